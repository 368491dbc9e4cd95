// Products with a slab of queries, which has one query in each lane.
#pragma once

#include "attention/attention.h"

namespace sdpa {

constexpr int kVectors = 3;
constexpr int kSlab = kVectors * kLanes;        // rows whose sums stay in registers
constexpr int kColumns = kLanes == 16 ? 8 : 4;  // keys, or channels, in those sums

// out[c][row] = out[c][row] * kept[row] + the sum over i of slab[i][row] * tile(i, c), for kColumns
// columns c. The tile has `stride` floats a key. Scores sum over its channels, and outputs its
// keys.
template <int Vectors, bool over_keys>
INLINE void Multiply(const float* slab, const float* tile, int64_t stride, int64_t depth,
                     const float* kept, float* out) {
  F32 sums[kColumns][Vectors] = {};
  for (int64_t i = 0; i < depth; ++i, slab += kSlab) {
    F32 rows[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) rows[v] = Load<F32>(slab + v * kLanes);
    UNROLLED for (int c = 0; c < kColumns; ++c) {
      const F32 factor = Pinned(Splat<F32>(tile[over_keys ? i * stride + c : c * stride + i]));
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[c][v] += rows[v] * factor;
    }
  }
  UNROLLED for (int c = 0; c < kColumns; ++c) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      float* to = out + c * kSlab + v * kLanes;
      Store(to, over_keys ? Load<F32>(to) * Load<F32>(kept + v * kLanes) + sums[c][v] : sums[c][v]);
    }
  }
}

}  // namespace sdpa
