// The instructions that multiply two quantized matrices. Each takes `kValues` values in a word.
#pragma once

#include "simd/simd.h"

// Unsigned by signed bytes. The left operand is made unsigned by an offset.
struct QuadDot {
  static constexpr int kValues = 4;
  typedef QuadSum Sum;
  static INLINE Sum Add(Sum sum, U32 a, U32 b) { return DotQuads(sum, U8(a), U8(b)); }
  static INLINE F32 Value(Sum sum) { return ToFloat(Total(sum)); }
};

struct PairDot {
  static constexpr int kValues = 2;
  typedef I32 Sum;
  static INLINE Sum Add(Sum sum, U32 a, U32 b) { return DotPairs(sum, I16(a), I16(b)); }
  static INLINE F32 Value(Sum sum) { return ToFloat(sum); }
};

struct Bf16Dot {
  static constexpr int kValues = 2;
  typedef F32 Sum;
  template <class Words>  // a template, as only some instruction sets declare DotBf16
  static INLINE Sum Add(Sum sum, Words a, Words b) {
    return DotBf16(sum, a, b);
  }
  static INLINE F32 Value(Sum sum) { return sum; }
};

struct FloatDot {
  static constexpr int kValues = 1;
  typedef F32 Sum;
  static INLINE Sum Add(Sum sum, U32 a, U32 b) { return sum + F32(a) * F32(b); }
  static INLINE F32 Value(Sum sum) { return sum; }
};
