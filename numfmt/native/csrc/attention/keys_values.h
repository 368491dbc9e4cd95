// Keys or values as they are stored, and how a run of positions becomes floats.
#pragma once

#include <algorithm>

#include "runtime/call.h"
#include "simd/simd.h"

namespace sdpa {  // scaled dot-product attention

constexpr int kKeys = 64;  // positions in a tile, which stays in L1 as floats

// As `storage` in ops/attention/native.py lists it.
struct Storage {
  enum Codes : int32_t { kFloat32, kBf16, kFp16, kInt8, kE4m3, kUint4, kTable };
  Codes codes;
  int32_t bits, block;
  int32_t zero;         // the zero point, where none is stored
  int32_t heads_first;  // whether the axes are [batch, heads, positions] or have heads last
};

struct Leaves {
  Array codes, scales, zeros;
};

// Asks for rows of memory one at a time, so that a loop can spread them over its own work.
struct Prefetcher {
  const uint8_t* row = nullptr;
  int64_t stride = 0, bytes = 0, left = 0;

  INLINE void Next() {
    if (left <= 0) return;
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(row + i, 0, 2);
    if (--left) row += stride;
  }
};

class Packed {
 public:
  // `tables` has the value of each element code, and then of each scale code of one byte.
  Packed(const Leaves& leaves, const Array& tables, const Storage& storage, int64_t width);

  int64_t batch() const { return leaves_.codes.shape[0]; }
  int64_t groups() const { return leaves_.codes.shape[storage_.heads_first ? 1 : 2]; }
  int64_t capacity() const { return leaves_.codes.shape[storage_.heads_first ? 2 : 1]; }

  // The floats of a row in a tile, where zeros fill the last vector.
  int64_t padded() const { return Ceil(width_, kLanes) * kLanes; }
  // The floats of scratch that `Decode` needs: the tile, then each block's step and zero point.
  int64_t room() const { return kKeys * (padded() + 2 * blocks_); }

  // Writes up to kKeys positions of a head to `tile`.
  void Decode(int64_t batch, int64_t group, int64_t first, int count, float* tile) const;

  // The same positions, where they lie if they are floats already.
  struct Rows {
    const float* data;
    int64_t stride;
  };
  Rows Read(int64_t batch, int64_t group, int64_t first, int count, float* tile) const;

  Prefetcher Ahead(int64_t batch, int64_t group, int64_t first, int64_t count) const;

 private:
  struct Run {
    const uint8_t* data;
    int64_t stride;
  };
  Run From(const Array& leaf, int64_t batch, int64_t group, int64_t first) const;
  void DecodeScales(Run run, int count, float* steps) const;
  void DecodeZeros(Run run, int count, float* zeros) const;
  void DecodeAny(Run run, int count, float* tile) const;
  template <bool has_zero, class Elements>
  void DecodeVectors(Run run, int count, float* tile, Elements elements) const;

  Leaves leaves_;
  Storage storage_;
  const float* tables_;
  int64_t width_, blocks_;
};

}  // namespace sdpa
