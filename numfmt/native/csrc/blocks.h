// What the weights of a block share, read from a panel.
#pragma once

#include "decoders.h"

// The scales, zero points and offsets of one group after another. The weight's ScaleType lies
// from `First` to `Last`, so a kernel spends no registers or branches on the others.
template <ScaleType First, ScaleType Last>
class BlocksOf {
 public:
  F32 scale[2];
  I32 zero[2];
  I16 minus_zero[2];
  const bool has_offsets;
  F32 offset[2] = {};  // added to each weight, after its scale

  INLINE BlocksOf(const Product& p, const Panel& panel, int step)
      : has_offsets(HasOffsets(First) || (HasOffsets(Last) && HasOffsets(p.scale_type))),
        scales_(panel.scale),
        zeros_(panel.zero),
        type_(p.scale_type),
        nested_shift_(__builtin_ctzll(int64_t(p.nested_blocks) * kPanel)),
        own_zero_(p.offset),
        middle_((p.largest + 1) / 2),
        groups_(Ceil(p.block_steps, p.group_steps)),
        at_(step / p.block_steps * kPanel),
        left_(groups_ - step % p.block_steps / p.group_steps) {
    scale[0] = scale[1] = Splat<F32>(1.f);
    zero[0] = zero[1] = Splat<I32>(p.offset);
    minus_zero[0] = minus_zero[1] = MinusZeroPair(zero[0]);
  }

  INLINE void Next() {
    if (__builtin_expect(Is(ScaleType::kE4m3), 1)) {  // its blocks are the shortest
      Read<1, LoadE4m3>();
    } else if (has_offsets) {
      ReadWithOffsets();
    } else if (Is(ScaleType::kNested)) {
      ReadNested();
    } else if (Is(ScaleType::kE8m0)) {
      Read<1, LoadE8m0>();
    } else if (Is(ScaleType::kFp32)) {
      Read<4, LoadFp32>();
    } else if (Is(ScaleType::kBf16)) {
      Read<2, LoadBf16>();
    } else if (Is(ScaleType::kFp16)) {
      Read<2, LoadFp16>();
    }
    if (!HasOffsets(First) && zeros_) {
      UNROLLED for (int c = 0; c < 2; ++c) {
        zero[c] = I32(WidenBytes(zeros_ + at_ + c * kLanes));
        minus_zero[c] = MinusZeroPair(zero[c]);
      }
    }
    if (!--left_) left_ = groups_, at_ += kPanel;
  }

 private:
  INLINE bool Is(ScaleType type) const {
    return type >= First && type <= Last && (First == Last || type == type_);
  }

  static INLINE F32 LoadE8m0(const void* from) { return F32(WidenBytes(from) << 23); }

  template <int Bytes, F32 (*Widen)(const void*)>
  INLINE void Read() {
    const uint8_t* from = scales_ + at_ * Bytes;
    scale[0] = Widen(from), scale[1] = Widen(from + kLanes * Bytes);
    PrefetchAhead(from);
  }

  // Where a block's bytes lie, and the fp16 units of its super-block.
  struct Nested {
    const uint8_t *multiples, *units;
  };

  template <int Bytes, int UnitBytes>
  INLINE Nested FindNested() const {
    const int64_t super_block = at_ >> nested_shift_;
    const uint8_t* start = scales_ + super_block * UnitBytes * kPanel;
    const Nested found{start + UnitBytes * kPanel + at_ * Bytes,
                       start + (super_block << nested_shift_) * Bytes};
    PrefetchAhead(found.multiples);
    UNROLLED for (int i = 0; i < UnitBytes * kPanel; i += 64) PrefetchAhead(found.units + i);
    return found;
  }

  static INLINE F32 InUnits(I32 multiples, const uint8_t* units, int vector) {
    return ToFloat(multiples) * LoadFp16(units + vector * kLanes * 2);
  }

  INLINE void ReadNested() {
    const auto [multiples, units] = FindNested<1, 2>();
    UNROLLED for (int c = 0; c < 2; ++c) {
      scale[c] = InUnits(I32(WidenBytes(multiples + c * kLanes)) - 128, units, c);
    }
  }

  INLINE void ReadWithOffsets() {
    F32 terms[4];  // two vectors of scales, and two of the offsets that the scheme subtracts
    if (Is(ScaleType::kNestedWithOffsets)) {
      const auto [multiples, units] = FindNested<2, 4>();
      UNROLLED for (int i = 0; i < 4; ++i) {
        terms[i] = InUnits(I32(WidenBytes(multiples + i * kLanes)), units, i);
      }
    } else if (Is(ScaleType::kNestedNibblesWithOffsets)) {
      const auto [multiples, units] = FindNested<1, 4>();
      UNROLLED for (int i = 0; i < 4; ++i) {
        const I32 both = I32(WidenBytes(multiples + i % 2 * kLanes));
        terms[i] = InUnits(i < 2 ? both & 15 : both >> 4, units, i);
      }
    } else if (Is(ScaleType::kFp16WithOffsets)) {
      ReadFour<2, LoadFp16>(terms);
    } else {
      ReadFour<4, LoadFp32>(terms);
    }
    UNROLLED for (int c = 0; c < 2; ++c) Centre(c, terms[c], terms[2 + c]);
  }

  template <int Bytes, F32 (*Widen)(const void*)>
  INLINE void ReadFour(F32* terms) const {
    const uint8_t* from = scales_ + at_ * 2 * Bytes;
    UNROLLED for (int i = 0; i < 4; ++i) terms[i] = Widen(from + i * kLanes * Bytes);
    UNROLLED for (int i = 0; i < 2 * Bytes * kPanel; i += 64) PrefetchAhead(from + i);
  }

  // Most of an offset comes off in integers, as a zero point at the middle code, so that no two
  // large sums cancel in float32. A block with no offset keeps its zeros exact.
  INLINE void Centre(int c, F32 step, F32 subtracted) {
    const I32 is_moved = subtracted != 0;
    const I32 middle = Splat<I32>(middle_), own = Splat<I32>(own_zero_);
    scale[c] = step;
    zero[c] = is_moved ? middle : own;
    minus_zero[c] = I16(is_moved ? I32(MinusZeroPair(middle)) : I32(MinusZeroPair(own)));
    offset[c] = is_moved ? ToFloat(middle - own) * step - subtracted : F32{};
  }

  const uint8_t *const scales_, *const zeros_;
  const ScaleType type_;
  const int nested_shift_;  // from `at_` to its super-block
  const int32_t own_zero_, middle_;
  const int groups_;  // of a block
  int64_t at_;
  int left_;
};

typedef BlocksOf<ScaleType::kNone, ScaleType::kFp32WithOffsets> Blocks;
typedef BlocksOf<ScaleType::kNone, ScaleType::kNested> PlainBlocks;
typedef BlocksOf<ScaleType::kNestedWithOffsets, ScaleType::kFp32WithOffsets> OffsetBlocks;
