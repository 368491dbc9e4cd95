// What the weights of a block share, read from a panel.
#pragma once

#include "decoders.h"

// The scales and zero points of one group after another.
class Blocks {
 public:
  F32 scale[2];
  I32 zero[2];
  I16 minus_zero[2];
  bool has_offsets = false;
  F32 offset[2] = {};  // added to each weight, after its scale

  INLINE Blocks(const Product& p, const Panel& panel, int step)
      : scales_(panel.scale),
        zeros_(panel.zero),
        type_(p.scale_type),
        groups_(Ceil(p.block_steps, p.group_steps)),
        at_(step / p.block_steps * kPanel),
        left_(groups_ - step % p.block_steps / p.group_steps) {
    scale[0] = scale[1] = Splat<F32>(1.f);
    zero[0] = zero[1] = Splat<I32>(p.offset);
    minus_zero[0] = minus_zero[1] = MinusZeroPair(zero[0]);
  }

  INLINE void Next() {
    if (__builtin_expect(type_ == ScaleType::kE4m3, 1)) {  // its blocks are the shortest
      Read<1, LoadE4m3>();
    } else if (type_ == ScaleType::kE8m0) {
      Read<1, LoadE8m0>();
    } else if (type_ == ScaleType::kFp32) {
      Read<4, LoadFp32>();
    } else if (type_ == ScaleType::kBf16) {
      Read<2, LoadBf16>();
    } else if (type_ == ScaleType::kFp16) {
      Read<2, LoadFp16>();
    }
    if (zeros_) {
      UNROLLED for (int c = 0; c < 2; ++c) {
        zero[c] = I32(WidenBytes(zeros_ + at_ + c * kLanes));
        minus_zero[c] = MinusZeroPair(zero[c]);
      }
    }
    if (!--left_) left_ = groups_, at_ += kPanel;
  }

 private:
  static INLINE F32 LoadE8m0(const void* from) { return F32(WidenBytes(from) << 23); }

  template <int Bytes, F32 (*Widen)(const void*)>
  INLINE void Read() {
    const uint8_t* from = scales_ + at_ * Bytes;
    scale[0] = Widen(from), scale[1] = Widen(from + kLanes * Bytes);
    PrefetchAhead(from);
  }

  const uint8_t *const scales_, *const zeros_;
  const ScaleType type_;
  const int groups_;  // of a block
  int64_t at_;
  int left_;
};
