// Keeps memory busy between a model's products.
//
// While one thread runs the small steps between two products, the others are idle, and so is the
// memory that bounds the speed of decoding. A model reads its weights in the same order at every
// step, so an idle thread can fetch the start of its share of the next one. A prefetch never faults
// and changes no result, so a wrong guess, even of an array that has been freed, does no harm.
#pragma once

#include <cstdint>
#include <unordered_map>

// Runs of memory that a loop reads side by side, each from its start to its end.
struct Streams {
  static constexpr int kMost = 12;
  int count = 0;
  uintptr_t start[kMost];
  int64_t bytes[kMost];

  void Add(const void* from, int64_t length) {
    if (!length || count == kMost) return;
    start[count] = reinterpret_cast<uintptr_t>(from);
    bytes[count++] = length;
  }
};

// Each thread has its own.
class StreamPrefetcher {
 public:
  // Notes that this thread, as one of `workers`, has just read its share of `streams`.
  void Note(const Streams& streams, int worker, int workers);

  // Fetches a little more of the share that came next last time. Returns false if none is left.
  bool Advance();

 private:
  std::unordered_map<uintptr_t, Streams> successors_;  // by the start of a loop's first stream
  Streams* previous_ = nullptr;                        // where the next share is to be recorded
  Streams left_;
  int pieces_left_ = 0;
};
