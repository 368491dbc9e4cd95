#include "runtime/prefetch.h"

#include <algorithm>

namespace {

constexpr int64_t kMostBytes = 384 << 10;  // which any recent core's L2 cache holds
constexpr int kPieces = 96;                // a thread looks for new work between pieces
constexpr size_t kMostLoops = 4096;        // that a thread remembers
constexpr int kLineBytes = 64;

// The start of a worker's share of each stream.
Streams StartOfShare(const Streams& streams, int worker, int workers) {
  int64_t total = 0;
  for (int i = 0; i < streams.count; ++i) total += streams.bytes[i];
  const double part = std::min(1.0 / workers, double(kMostBytes) / total);
  Streams share = streams;
  for (int i = 0; i < streams.count; ++i) {
    share.start[i] += streams.bytes[i] / workers * worker;
    share.bytes[i] *= part;
  }
  return share;
}

}  // namespace

void StreamPrefetcher::Note(const Streams& streams, int worker, int workers) {
  if (!streams.count) return;
  if (previous_) *previous_ = StartOfShare(streams, worker, workers);
  if (successors_.size() >= kMostLoops) successors_.clear();
  previous_ = &successors_[streams.start[0]];
  left_ = *previous_;
  pieces_left_ = left_.count ? kPieces : 0;
}

bool StreamPrefetcher::Advance() {
  if (!pieces_left_) return false;
  for (int i = 0; i < left_.count; ++i) {
    for (int64_t lines = left_.bytes[i] / kLineBytes / pieces_left_; lines > 0; --lines) {
      __builtin_prefetch(reinterpret_cast<const void*>(left_.start[i]), 0, 2);
      left_.start[i] += kLineBytes;
      left_.bytes[i] -= kLineBytes;
    }
  }
  --pieces_left_;
  return true;
}
