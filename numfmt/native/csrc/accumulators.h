// One step of each accumulator, for a few rows and a vector of columns.
// numfmt/emulation/reference.py defines them, and these give the same bits.
#pragma once

#include <algorithm>

#include "doubles.h"

namespace accumulators {

enum Method : int32_t { kFused, kBlockwise, kTwoStage, kInterleaved, kPairwise, kPlain };
enum Rounding : int32_t { kNearestEven, kNearestAway, kTowardZero, kUp, kDown };

struct Settings {
  Method method;
  int32_t group, bits;
  int32_t whole_bits;  // of a product's significand
  int32_t promote, underflow;
  // How the total is rounded.
  Rounding rounding;
  int32_t mantissa_bits, min_exponent;
  float largest, overflow;
};

constexpr int kRows = 4;
constexpr int kExactRun = 16, kGuardBits = 8;
// No product's exponent lies this far from zero, and doubles reach further.
constexpr int kFar = 700;
// Values with exponents within this of zero are ordinary: float32 holds their products as they are.
constexpr int kOrdinary = 38;

#define EACH_ROW UNROLLED for (int r = 0; r < kRows; ++r)

// Rows of `a`, and columns of `b` with a vector for each k. If they are all ordinary, `a` and `b`
// hold values, and otherwise significands.
struct Tile {
  const float* a[kRows];
  const int32_t* a_exponent[kRows];
  const F32* b;
  const I32* b_exponent;
  // For the blockwise method, these hold the `Summary` of each exact run.
  const int32_t* a_runs[kRows];
  const I32* b_runs;
};

// The products first, first + stride and so on, up to `end`.
struct Span {
  int64_t first, end;
  int stride = 1;
};

class Rounder {
 public:
  // With `clamps`, a mode that rounds a finite value toward zero stops at the largest one.
  Rounder(const Settings& s, bool clamps)
      : rounding_(s.rounding),
        clamps_(clamps),
        least_normal_(PowerOfTwo(s.min_exponent)),
        epsilon_(PowerOfTwo(-s.mantissa_bits)),
        largest_(s.largest),
        overflow_(s.overflow) {}

  INLINE F64 operator()(F64 x) const {
    const F64 magnitude = Magnitude(x), unit = Binade(x, least_normal_) * epsilon_;
    F64 rounded, beyond = Splat<F64>(overflow_);
    if (rounding_ == kNearestEven) {
      rounded = Nearest(magnitude, unit);
    } else if (rounding_ == kTowardZero && !clamps_) {
      rounded = Floor(magnitude, unit);
    } else if (rounding_ == kNearestAway) {
      rounded = Floor(magnitude, unit);
      rounded = magnitude - rounded >= 0.5 * unit ? rounded + unit : rounded;
    } else {
      const F64 outward = x * (rounding_ == kUp ? 1.0 : rounding_ == kDown ? -1.0 : 0.0);
      rounded = outward > 0 ? Magnitude(Floor(-magnitude, unit)) : Floor(magnitude, unit);
      const F64 limit = magnitude < INFINITY ? Splat<F64>(largest_) : beyond;
      if (clamps_) beyond = outward > 0 ? beyond : limit;
    }
    return WithSignOf(rounded > largest_ ? beyond : rounded, x);
  }

  INLINE Doubles operator()(const Doubles& x) const {
    return {{(*this)(x.half[0]), (*this)(x.half[1])}};
  }

 private:
  Rounding rounding_;
  bool clamps_;
  double least_normal_, epsilon_, largest_, overflow_;
};

INLINE I32 Clamped(I32 x, int least, int most) {
  return Min(Max(x, Splat<I32>(least)), Splat<I32>(most));
}

// A value far below 1 truncates to zero, however far below it is.
INLINE F32 FloatPowerOfTwo(I32 exponent) { return F32((Clamped(exponent, -126, 127) + 127) << 23); }

INLINE U32 Whole(F32 x) { return U32(__builtin_convertvector(x, I32)); }

// The exponent of a total: `least` for a subnormal, and `of_zero` for a zero.
INLINE I32 ExponentOf(const Doubles& total, int least, int of_zero) {
  const I32 field = I32(HighWords(total) >> 20 & 0x7FF);
  return field == 0 ? Splat<I32>(of_zero) : Clamped(field - 1023, least, kFar);
}

// Raises each `top` to the greatest exponent among the products.
INLINE void RaiseTops(const Tile& t, Span span, I32 (&top)[kRows]) {
#pragma GCC unroll 4
  for (int64_t k = span.first; k < span.end; k += span.stride) {
    EACH_ROW top[r] = Max(top[r], t.a_exponent[r][k] + t.b_exponent[k]);
  }
}

// Adds `kCount` products of each row, whose sum float32 holds exactly.
template <int kCount>
INLINE void ExactSums(const Tile& t, int64_t k, F32 (&sum)[kRows]) {
  EACH_ROW sum[r] = t.a[r][k] * t.b[k];
  UNROLLED for (int i = 1; i < kCount; ++i) { EACH_ROW sum[r] += t.a[r][k + i] * t.b[k + i]; }
}

// The terms of a sum, in units of its last place. A term is a product, or an exact run of them.
template <bool kIsOrdinary, Method kMethod>
class Terms {
 public:
  static constexpr int kRun = kMethod == kBlockwise ? kExactRun : 1;

  INLINE Terms(const Tile& t, const I32 (&last_place)[kRows]) : t_(t) {
    EACH_ROW {
      last_place_[r] = last_place[r];
      scale_[r] = FloatPowerOfTwo(-last_place[r]);
      special_[r] = F32{};
    }
  }

  INLINE void Get(int64_t k, F32 (&term)[kRows]) {
    ExactSums<kRun>(t_, k, term);
    if constexpr (kIsOrdinary) {
      EACH_ROW term[r] *= scale_[r];
    } else {
      I32 exponent[kRows];
      EACH_ROW exponent[r] = t_.a_exponent[r][k] + t_.b_exponent[k];
      RaiseTops(t_, {k + 1, k + kRun}, exponent);
      EACH_ROW {
        special_[r] += kMethod == kTwoStage ? Overflowed(term[r], exponent[r]) : term[r];
        const F32 finite = (I32(term[r]) & kMagnitude) < kInfinity ? term[r] : F32{};
        term[r] = finite * FloatPowerOfTwo(exponent[r] - last_place_[r]);
      }
    }
  }

  // Where a term was not finite, that decides the sum.
  INLINE Doubles Completed(int r, const Doubles& sum) const {
    return kIsOrdinary ? sum : sum + NonFinite(special_[r]);
  }

 private:
  static INLINE F32 Overflowed(F32 product, I32 exponent) {
    const I32 carries = F32(I32(product) & kMagnitude) >= 2;
    return (exponent - carries > 127) & (product != 0) ? product * INFINITY : product;
  }

  const Tile& t_;
  I32 last_place_[kRows];
  F32 scale_[kRows], special_[kRows];
};

// Truncates each term at `bits` places below `top`, and adds them.
template <bool kIsOrdinary, Method kMethod>
INLINE void AlignedSums(const Tile& t, const Settings& s, Span span, const I32 (&top)[kRows],
                        Doubles (&sum)[kRows]) {
  I32 last_place[kRows];
  EACH_ROW last_place[r] = top[r] - s.bits;
  Terms<kIsOrdinary, kMethod> terms(t, last_place);
  F32 term[kRows];
  const int spare_bits = 31 - s.bits - s.whole_bits;
  if (kMethod != kBlockwise && spare_bits >= 2) {
    // One word takes as many terms as cannot overflow it.
    const int64_t length = int64_t(span.stride) << spare_bits;
    EACH_ROW sum[r] = {};
    for (int64_t k = span.first; k < span.end;) {
      U32 whole[kRows] = {};
      for (const int64_t end = std::min(k + length, span.end); k < end; k += span.stride) {
        terms.Get(k, term);
        EACH_ROW whole[r] += Whole(term[r]);
      }
      EACH_ROW sum[r] = sum[r] + ToDoubles(I32(whole[r]));
    }
  } else {
    U32 high[kRows] = {}, low[kRows] = {};
    for (int64_t k = span.first; k < span.end; k += span.stride * terms.kRun) {
      terms.Get(k, term);
      EACH_ROW {
        const U32 leading = Whole(term[r] * 0x1p-22f);
        high[r] += leading;
        low[r] += Whole(term[r] - ToFloat(I32(leading)) * 0x1p22f);
      }
    }
    EACH_ROW sum[r] = ToDoubles(I32(high[r])) * 0x1p22 + ToDoubles(I32(low[r]));
  }
  EACH_ROW sum[r] = terms.Completed(r, sum[r] * PowerOfTwo(last_place[r]));
}

template <bool kIsOrdinary, Method kMethod>
INLINE void FusedStep(const Tile& t, const Settings& s, const Rounder& round, Span group,
                      Doubles (&total)[kRows]) {
  I32 top[kRows];
  EACH_ROW top[r] = ExponentOf(total[r], s.min_exponent, s.min_exponent - s.underflow);
  RaiseTops(t, group, top);
  Doubles products[kRows];
  AlignedSums<kIsOrdinary, kMethod>(t, s, group, top, products);
  EACH_ROW {
    const Doubles aligned = Each(Truncated, total[r], PowerOfTwo(top[r] - s.bits));
    // Adding zero turns a negative zero into a positive one.
    total[r] = round(products[r] + aligned) + Doubles{};
  }
}

template <bool kIsOrdinary, bool kIsInterleaved>
INLINE void TwoStageStep(const Tile& t, const Settings& s, const Rounder& round, Span group,
                         Doubles (&total)[kRows]) {
  constexpr int kParts = kIsInterleaved ? 2 : 1;
  I32 tops[kParts][kRows];
  Doubles sums[kParts][kRows];
  UNROLLED for (int part = 0; part < kParts; ++part) {
    const Span span{group.first + part, group.end, kParts};
    EACH_ROW tops[part][r] = Splat<I32>(-kFar);
    RaiseTops(t, span, tops[part]);
    AlignedSums<kIsOrdinary, kTwoStage>(t, s, span, tops[part], sums[part]);
  }
  const double least_normal = PowerOfTwo(s.min_exponent), guard = PowerOfTwo(-kGuardBits);
  const double adder_epsilon = PowerOfTwo(1 - s.bits - kGuardBits);
  EACH_ROW {
    I32 top = tops[0][r];
    Doubles products = sums[0][r];
    if constexpr (kIsInterleaved) {
      top = Max(top, tops[1][r]);
      const Doubles unit = PowerOfTwo(top - s.bits);
      products = Each(Floor, products, unit) + Each(Floor, sums[1][r], unit);
    }
    const I32 own = ExponentOf(total[r], s.min_exponent, s.min_exponent);
    top = Max(top, own);
    const Doubles unit = PowerOfTwo(top - s.bits);
    Doubles aligned = Each(Floor, total[r], unit);
    if constexpr (kIsInterleaved) {
      const Doubles kept = FromHighWords(U32(own >= top - s.bits - 1) & 0x3FF00000);  // 1 or 0
      aligned = aligned * kept;
    }
    const auto cut = [&](F64 x) { return Floor(x, Binade(x, least_normal) * adder_epsilon); };
    total[r] = round(Each(cut, Each(Floor, products, unit * guard) + aligned));
  }
}

// No sum of ordinary products is subnormal.
template <bool kIsOrdinary>
INLINE F32 Flushed(F32 x) {
  if constexpr (kIsOrdinary) return x;
  return (I32(x) & kInfinity) == 0 ? F32(I32(x) & ~kMagnitude) : x;
}

template <bool kIsOrdinary, int kCount>
INLINE F32 PairwiseSum(const Tile& t, int r, int64_t k) {
  if constexpr (kCount > 1) {
    const F32 first = PairwiseSum<kIsOrdinary, kCount / 2>(t, r, k);
    return Flushed<kIsOrdinary>(first + PairwiseSum<kIsOrdinary, kCount / 2>(t, r, k + kCount / 2));
  } else if constexpr (kIsOrdinary) {
    return t.a[r][k] * t.b[k];
  } else {
    const F32 a = t.a[r][k] * FloatPowerOfTwo(Splat<I32>(t.a_exponent[r][k]));
    return Flushed<false>(a * (t.b[k] * FloatPowerOfTwo(t.b_exponent[k])));
  }
}

// It is instantiated for the longest group, and calls itself for shorter ones.
template <bool kIsOrdinary, int kGroup = 16>
void PairwiseSums(const Tile& t, const Settings& s, Span span, Doubles (&total)[kRows]) {
  if constexpr (kGroup > 1) {
    if (s.group < kGroup) return PairwiseSums<kIsOrdinary, kGroup / 2>(t, s, span, total);
  }
  F32 sum[kRows];
  EACH_ROW sum[r] = ToFloats(total[r]);
  for (int64_t k = span.first; k < span.end; k += kGroup) {
    EACH_ROW sum[r] = Flushed<kIsOrdinary>(sum[r] + PairwiseSum<kIsOrdinary, kGroup>(t, r, k));
  }
  EACH_ROW total[r] = ToDoubles(sum[r]);
}

// The tile holds significands.
inline void PlainSums(const Tile& t, const Settings& s, Span span, Doubles (&total)[kRows]) {
  const Rounder round(s, true);
  const auto add = [&](F64 sum, F64 product) {
    // Rounding down is the one mode in which opposite values give -0.
    return round(s.rounding == kDown ? -SumToOdd(-sum, -product) : SumToOdd(sum, product));
  };
  for (int64_t k = span.first; k < span.end; ++k) {
    const Doubles b = ToDoubles(t.b[k]) * PowerOfTwo(Max(t.b_exponent[k], Splat<I32>(-kFar)));
    EACH_ROW {
      const double a = t.a[r][k] * PowerOfTwo(std::max(t.a_exponent[r][k], -kFar));
      total[r] = Each(add, total[r], b * a);
    }
  }
}

}  // namespace accumulators
