// What a quantized cache takes out of keys and values: `Channels` of llm/layers/channels.py.
#pragma once

#include "attention/keys_values.h"

namespace sdpa {

// Rotates the pairs (i, i + half) of a head, and copies the channels after them.
INLINE void Rope(const float* from, const float* cos, const float* sin, int64_t half, int64_t width,
                 float* to) {
  const auto turn = [&](auto type, int64_t i) {
    using T = decltype(type);
    const T first = Load<T>(from + i), second = Load<T>(from + half + i);
    Store(to + i, first * Load<T>(cos + i) - second * Load<T>(sin + i));
    Store(to + half + i, second * Load<T>(cos + i) + first * Load<T>(sin + i));
  };
  int64_t i = 0;
  for (; i + kLanes <= half; i += kLanes) turn(F32{}, i);
  for (; i < half; ++i) turn(float{}, i);
  if (2 * half < width) std::copy(from + 2 * half, from + width, to + 2 * half);
}

// The width is a multiple of 16, and so is the block of the Hadamard rotation, unless it is 1.
class Channels {
 public:
  // `vectors` is [groups, kVectors, width]. A row of `turns` has RoPE's cosines and then its sines:
  // for each position in a tile, and then for the start of each tile. `turns_by_pair` is the first
  // of those parts, transposed.
  Channels(const Array& vectors, const Array& turns, const Array& turns_by_pair, int rotation,
           bool centres_keys, const Packed& keys);

  bool centres_keys() const { return centres_keys_; }

  // Each of these changes one head in place. `scratch` has room for two.
  void StoreKey(int64_t group, int64_t position, float* key, float* scratch) const;
  void StoreValue(int64_t group, float* value) const;
  void MatchQuery(int64_t group, float* query) const;  // so that it meets the stored keys
  void RestoreQuery(int64_t group, float* query) const;
  void RestoreOutput(int64_t group, float* output) const;

  // For a tile that starts at a multiple of kKeys, either of these puts the keys' centres back.
  void AddCentres(int64_t group, int64_t first, int count, float* keys, float* scratch) const;
  void AddScores(int64_t group, int64_t first, const float* restored_query, float* scores,
                 float* scratch) const;

 private:
  enum Vector { kKeyCentre, kFirstKeyCentre, kKeyGain, kValueCentre, kValueGain, kVectors };
  const float* Of(int64_t group, Vector vector) const {
    return vectors_ + (group * kVectors + vector) * width_;
  }
  void Turn(int64_t row, const float* from, float* to) const;
  void CentreAt(int64_t group, int64_t position, const float* of_tile, float* to) const;
  void Hadamard(float* x) const;

  const float *vectors_, *turns_, *turns_by_pair_;
  int64_t width_, half_, rotation_;
  bool centres_keys_;
};

}  // namespace sdpa
