// The cards' steps in 32-bit lanes, for tiles whose values are all ordinary. No total can then
// overflow or be subnormal, so float32 holds it. They give the bits of the steps in accumulators.h.
#pragma once

#include "accumulators.h"

namespace accumulators {

// Ordinary products, and so their sums, are multiples of this power of two.
constexpr int kLeastPlace = -2 * (kOrdinary + 11);

// Says whether these steps serve the accumulator. Its sums must fit their words.
inline bool SumsInFloats(const Settings& s) {
  if (s.min_exponent != -126 || s.largest < 0x1p127f) return false;
  if (s.method == kFused) return s.rounding == kTowardZero && s.bits + s.whole_bits <= 29;
  if (s.method == kBlockwise) return s.rounding == kTowardZero && s.group <= 64;
  const bool is_small = s.bits == 24 && s.whole_bits == 2 && s.group <= 16;
  const bool to_float32 = s.rounding == kNearestEven && s.mantissa_bits == 23;
  return is_small && to_float32;
}

// A total that starts like this stays a multiple of 2^kLeastPlace, and far from overflow.
INLINE bool IsOrdinaryTotal(const Doubles (&total)[kRows]) {
  I32 unusual = {};
  EACH_ROW {
    const I32 exponent = ExponentOf(total[r], -kFar, 0);
    unusual |= (exponent < kLeastPlace + 23) | (exponent > 2 * kOrdinary);
  }
  return Sum(unusual) == 0;
}

INLINE I32 ExponentOf(F32 total) { return ((I32(total) & kMagnitude) >> 23) - 127; }

INLINE F32 NormalPowerOfTwo(I32 exponent) { return F32((exponent + 127) << 23); }

INLINE I32 ShiftedRight(I32 x, I32 distance) { return x >> Min(distance, Splat<I32>(31)); }

// Describes an exact run of one operand, whose values share an exponent unless they are zero. That
// exponent is the high half of the word, and the low half marks the values that are not zero.
template <class V>
INLINE V Summary(const V* exponents) {
  V top = exponents[0], marks = {};
  UNROLLED for (int i = 0; i < kExactRun; ++i) {
    top = Max(top, exponents[i]);
    marks |= exponents[i] > -kFar ? Splat<V>(1 << i) : V{};
  }
  return top * (1 << kExactRun) + marks;
}

// It does what `RaiseTops` does, a run at a time.
INLINE void RaiseTopsByRuns(const Tile& t, Span span, I32 (&top)[kRows]) {
  for (int64_t run = span.first / kExactRun; run < span.end / kExactRun; ++run) {
    const I32 marks = t.b_runs[run] & 0xFFFF, b_exponent = t.b_runs[run] >> kExactRun;
    EACH_ROW {
      const I32 a = Splat<I32>(t.a_runs[r][run]);
      top[r] = (a & marks) == 0 ? top[r] : Max(top[r], (a >> kExactRun) + b_exponent);
    }
  }
}

// Scales each product, truncates it, and adds them in one word.
INLINE void WholeSums(const Tile& t, Span span, const F32 (&scale)[kRows], I32 (&sum)[kRows]) {
  EACH_ROW sum[r] = I32(Whole(t.a[r][span.first] * t.b[span.first] * scale[r]));
  for (int64_t k = span.first + span.stride; k < span.end; k += span.stride) {
    EACH_ROW sum[r] += I32(Whole(t.a[r][k] * t.b[k] * scale[r]));
  }
}

// Truncates the exact value `nearest + error`. A comparison that holds is -1, which steps a float
// toward zero.
INLINE F32 TowardZero(F32 nearest, F32 error, int mantissa_bits) {
  return F32((I32(nearest) + (error * nearest < 0)) & -(1 << (23 - mantissa_bits)));
}

// A sum of up to 48 bits: 2^24 * high + low.
struct Parts {
  I32 high = {}, low = {};

  INLINE void Add(I32 word) {
    high += word >> 24;
    low += word & 0xFFFFFF;
  }

  // It truncates the term.
  INLINE void Add(F32 term) {
    const I32 leading = I32(Whole(term * 0x1p-24f));
    high += leading;
    low += I32(Whole(term - ToFloat(leading) * 0x1p24f));
  }

  INLINE F32 Truncated(int mantissa_bits) const {
    const F32 leading = ToFloat(high + (low >> 24)) * 0x1p24f, rest = ToFloat(low & 0xFFFFFF);
    const F32 nearest = leading + rest;
    return TowardZero(nearest, rest - (nearest - leading), mantissa_bits);
  }
};

// It rounds toward zero.
template <Method kMethod>
INLINE void FusedStep(const Tile& t, const Settings& s, Span group, F32 (&total)[kRows]) {
  I32 top[kRows];
  // This floor keeps the last place normal. It lies below kLeastPlace, so nothing is lost there.
  EACH_ROW top[r] = Max(ExponentOf(total[r]), Splat<I32>(s.bits - 126));
  kMethod == kBlockwise ? RaiseTopsByRuns(t, group, top) : RaiseTops(t, group, top);
  F32 scale[kRows];
  EACH_ROW scale[r] = NormalPowerOfTwo(s.bits - top[r]);
  const auto unscaled = [&](int r, F32 whole) { return whole * F32((254 << 23) - I32(scale[r])); };

  if (kMethod == kFused && s.group < 1 << (30 - s.bits - s.whole_bits)) {  // One word takes all.
    I32 words[kRows];
    WholeSums(t, group, scale, words);
    EACH_ROW {
      const I32 word = words[r] + I32(Whole(total[r] * scale[r]));
      const F32 nearest = ToFloat(word), error = ToFloat(word - I32(Whole(nearest)));
      total[r] = unscaled(r, TowardZero(nearest, error, s.mantissa_bits));
    }
    return;
  }
  Parts sum[kRows];
  if constexpr (kMethod == kBlockwise) {
    EACH_ROW sum[r].Add(total[r] * scale[r]);
    for (int64_t k = group.first; k < group.end; k += kExactRun) {
      F32 run[kRows];
      ExactSums<kExactRun>(t, k, run);
      EACH_ROW sum[r].Add(run[r] * scale[r]);
    }
  } else {
    EACH_ROW sum[r].low = I32(Whole(total[r] * scale[r]));
    const int64_t length = int64_t(1) << (31 - s.bits - s.whole_bits);
    for (int64_t k = group.first; k < group.end; k += length) {
      I32 words[kRows];
      WholeSums(t, {k, std::min(k + length, group.end)}, scale, words);
      EACH_ROW sum[r].Add(words[r]);
    }
  }
  EACH_ROW total[r] = unscaled(r, sum[r].Truncated(s.mantissa_bits));
}

// It keeps 24 bits, and rounds to nearest.
template <bool kIsInterleaved>
INLINE void TwoStageStep(const Tile& t, Span group, F32 (&total)[kRows]) {
  constexpr int kParts = kIsInterleaved ? 2 : 1, kBits = 24;
  I32 tops[kParts][kRows], sums[kParts][kRows];
  UNROLLED for (int part = 0; part < kParts; ++part) {
    const Span span{group.first + part, group.end, kParts};
    EACH_ROW tops[part][r] = Splat<I32>(kLeastPlace);
    RaiseTops(t, span, tops[part]);
    F32 scale[kRows];
    EACH_ROW scale[r] = NormalPowerOfTwo(kBits - tops[part][r]);
    WholeSums(t, span, scale, sums[part]);
  }
  EACH_ROW {
    I32 products_top = tops[0][r], products = sums[0][r];
    if constexpr (kIsInterleaved) {
      products_top = Max(products_top, tops[1][r]);
      products = ShiftedRight(products, products_top - tops[0][r]) +
                 ShiftedRight(sums[1][r], products_top - tops[1][r]);
    }
    const I32 own = ExponentOf(total[r]), top = Max(products_top, own);
    const I32 significand =
        I32(Whole(total[r] * NormalPowerOfTwo(kBits - Max(own, Splat<I32>(kLeastPlace)))));
    I32 aligned = ShiftedRight(significand, top - own);
    if constexpr (kIsInterleaved) aligned &= top - own <= kBits + 1;

    // The sum is `whole` last places, and the eight guard bits below them.
    const I32 distance = top - products_top, lifted = Max(kGuardBits - distance, I32{});
    const I32 whole = ShiftedRight(products, distance) + aligned;
    U32 guard = U32(ShiftedRight(products, distance + lifted - kGuardBits)) << U32(lifted) & 0xFF;
    // The adder is 32 bits wide, so each bit of `whole` past 24 costs a guard bit.
    const I32 excess = (whole ^ whole >> 31) >> (kBits - 1) | 1;
    guard &= -Whole(F32(I32(ToFloat(excess)) & kInfinity));
    const F32 rest = ToFloat((whole & 0xFF) << kGuardBits | I32(guard)) * 0x1p-8f;
    total[r] = (ToFloat(whole & ~0xFF) + rest) * NormalPowerOfTwo(top - kBits);
  }
}

}  // namespace accumulators
