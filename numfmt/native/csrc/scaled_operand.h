// An operand of the product of two quantized matrices, and how its codes become values.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/call.h"
#include "simd/simd.h"

// What a code means. numfmt/ops/scaled_native.py fills this in.
struct Element {
  enum Kind : int32_t { kInt8, kNibble, kFloat } kind;

  // An int8, or the table's entry for a nibble, counts this unit. No magnitude exceeds `largest`.
  float unit;
  int32_t largest;
  int8_t table[16];

  // A float's code is infinite or NaN if its bits under the mask equal the pattern.
  int32_t bits, mantissa_bits, bias;
  int32_t special_mask, special_pattern, has_infinity;

  bool is_whole() const { return kind != kFloat; }
};

// A matrix whose rows run along the axis that the product sums over.
struct ScaledOperand {
  Array codes;        // [rows, bytes]
  Array block_scale;  // [rows, blocks]
  Array row_scale;    // [rows]
  Element element;
  int64_t depth, block;  // values in a row, and in a block

  int64_t rows() const { return codes.rows(); }
  bool has_blocks() const { return block < depth; }
};

// Reads a vector of values from a row, a byte each. Places past the row's end are zero.
class ByteReader {
 public:
  explicit ByteReader(const ScaledOperand& operand)
      : is_nibble_(operand.element.kind == Element::kNibble),
        depth_(operand.depth),
        table_(Repeated(operand.element.table)) {}

  int64_t ByteOf(int64_t at) const { return at >> is_nibble_; }

  INLINE U8 Full(const uint8_t* row, int64_t at) const {
    if (!is_nibble_) return Load<U8>(row + at);
    const U16 pairs = BytesToWords(row + ByteOf(at));
    return Shuffle(table_, U8((pairs | pairs << 4) & 0x0F0F));
  }

  U8 Last(const uint8_t* row, int64_t at) const {
    uint8_t padded[kVectorBytes] = {};
    const int64_t count = depth_ - at;
    std::memcpy(padded, row + ByteOf(at), ByteOf(count - 1) + 1);
    Store(padded, Full(padded, 0));
    std::memset(padded + count, 0, kVectorBytes - count);
    return Load<U8>(padded);
  }

 private:
  const bool is_nibble_;
  const int64_t depth_;
  const U8 table_;
};

// Each decoder gives the value of one of the four bytes in each lane.
struct WholeDecoder {
  explicit WholeDecoder(const Element&) {}
  INLINE F32 operator()(U32 bytes, int index) const {
    return ToFloat(I32(bytes << (24 - 8 * index)) >> 24);
  }
};

class FloatDecoder {
 public:
  explicit FloatDecoder(const Element& e)
      : spare_bits_(8 - e.bits),
        to_fields_(Splat<I32>(9 + e.mantissa_bits - e.bits)),
        fields_(Splat<I32>(((1 << (e.bits - 1)) - 1) << (23 - e.mantissa_bits))),
        rebias_(Splat<I32>((127 - e.bias) << 23)),
        special_mask_(Splat<U32>(uint32_t(e.special_mask) << (32 - e.bits))),
        special_pattern_(Splat<U32>(uint32_t(e.special_pattern) << (32 - e.bits))),
        special_(Splat<I32>(e.has_infinity ? kInfinity : kMagnitude)),
        least_normal_(Splat<F32>(std::ldexp(1.f, 1 - e.bias))) {}

  INLINE F32 operator()(U32 bytes, int index) const {
    const U32 code = bytes << Splat<U32>(uint32_t(24 - 8 * index + spare_bits_));
    const I32 fields = I32(code) >> to_fields_ & fields_;
    // A subnormal is read as a normal number and then corrected, as the processor would flush it.
    const F32 normal = F32(fields + rebias_);
    const I32 finite = Min(I32(normal), I32(normal * 2.f - least_normal_));
    const I32 magnitude = (code & special_mask_) == special_pattern_ ? fields | special_ : finite;
    return F32(U32(magnitude) | (code & 0x80000000));
  }

 private:
  const int spare_bits_;
  const I32 to_fields_, fields_, rebias_;
  const U32 special_mask_, special_pattern_;
  const I32 special_;
  const F32 least_normal_;
};
