// A double for each lane of a vector. Doubles hold every float32, subnormals too, and their exact
// products. Every operation here is a plain one on whole vectors, so all instruction sets agree.
#pragma once

#include <cmath>

#include "simd/simd.h"

typedef double F64 __attribute__((vector_size(kVectorBytes)));
typedef uint64_t U64 __attribute__((vector_size(kVectorBytes)));

constexpr uint64_t kSign64 = uint64_t(1) << 63, kExponent64 = uint64_t(0x7FF) << 52;
constexpr uint64_t kLowWord = 0xFFFFFFFF;

// Even lanes are in the first half and odd lanes in the second, so nothing moves far.
struct Doubles {
  F64 half[2];
};

// Applies a function of vectors to both halves.
template <class Function, class... Arguments>
INLINE Doubles Each(Function function, const Arguments&... arguments) {
  return {{function(arguments.half[0]...), function(arguments.half[1]...)}};
}

INLINE Doubles operator+(const Doubles& a, const Doubles& b) {
  return {{a.half[0] + b.half[0], a.half[1] + b.half[1]}};
}

INLINE Doubles operator*(const Doubles& a, const Doubles& b) {
  return {{a.half[0] * b.half[0], a.half[1] * b.half[1]}};
}

INLINE Doubles operator*(const Doubles& a, double b) { return {{a.half[0] * b, a.half[1] * b}}; }

INLINE Doubles FromHighWords(U32 words) {
  return {{F64(U64(words) << 32), F64(U64(words) & ~kLowWord)}};
}

INLINE U32 HighWords(const Doubles& x) {
  return U32(U64(x.half[0]) >> 32 | (U64(x.half[1]) & ~kLowWord));
}

INLINE U32 LowWords(const Doubles& x) {
  return U32((U64(x.half[0]) & kLowWord) | U64(x.half[1]) << 32);
}

// The exponent is from -1022 to 1023.
INLINE Doubles PowerOfTwo(I32 exponent) { return FromHighWords(U32(exponent + 1023) << 20); }

INLINE double PowerOfTwo(int exponent) {
  const uint64_t bits = uint64_t(exponent + 1023) << 52;
  return Load<double>(&bits);
}

// The low word of 2^52 counts in ones.
INLINE Doubles ToDoubles(I32 whole) {
  const U64 words = U64(U32(whole) ^ 0x80000000), base = U64(Splat<F64>(0x1p52));
  const double offset = 0x1p52 + 0x1p31;
  return {{F64((words & kLowWord) | base) - offset, F64(words >> 32 | base) - offset}};
}

INLINE F64 Magnitude(F64 x) { return F64(U64(x) & ~kSign64); }
INLINE F64 WithSignOf(F64 magnitude, F64 x) { return F64(U64(magnitude) | (U64(x) & kSign64)); }

// Keeps infinities and NaNs, and turns finite values into zeros.
INLINE Doubles NonFinite(F32 x) {
  const I32 magnitude = I32(x) & kMagnitude;
  const U32 words = (U32(x) & 0x80000000) | 0x7FF00000 | U32(magnitude > kInfinity) >> 12;
  return FromHighWords(words & U32(magnitude >= kInfinity));
}

// A conversion by the processor would flush subnormals, as XLA's threads ask it to.
INLINE Doubles ToDoubles(F32 x) {
  const I32 magnitude = I32(x) & kMagnitude, field = Max(magnitude >> 23, Splat<I32>(1));
  const Doubles finite = ToDoubles(magnitude - ((field - 1) << 23)) * PowerOfTwo(field - 150);
  const Doubles signs = FromHighWords(U32(x));
  return Each([](F64 value, F64 sign) { return WithSignOf(Magnitude(value), sign); },
              finite + NonFinite(x), signs);
}

// Each value must be one that float32 holds.
INLINE F32 ToFloats(const Doubles& x) {
  const U32 high = HighWords(x), magnitude = high & kMagnitude;
  const U32 normal = (magnitude - ((1023 - 127) << 20)) << 3 | LowWords(x) >> 29;
  const U32 subnormal = LowWords(Each([](F64 v) { return Magnitude(v) * 0x1p149 + 0x1p52; }, x));
  const U32 special = kInfinity | (magnitude << 3 & 0x400000);
  const U32 finite = magnitude < (1023 - 126) << 20 ? subnormal : normal;
  return F32((magnitude < 0x7FF00000 ? finite : special) | (high & 0x80000000));
}

// Rounds to a multiple of `unit`, a power of two. The value must be under 2^51 units.
INLINE F64 Nearest(F64 x, F64 unit) {
  const F64 large = unit * 0x1.8p52;
  return (x + large) - large;
}

INLINE F64 Floor(F64 x, F64 unit) {
  const F64 nearest = Nearest(x, unit);
  return nearest > x ? nearest - unit : nearest;
}

INLINE F64 Truncated(F64 x, F64 unit) { return WithSignOf(Floor(Magnitude(x), unit), x); }

// The power of two at or below a magnitude, at least `least`. It is finite even for infinity.
INLINE F64 Binade(F64 x, double least) {
  return Min(Max(F64(U64(x) & kExponent64), Splat<F64>(least)), Splat<F64>(0x1p700));
}

// Adds, and rounds to odd, so that a later rounding to 51 bits or fewer is the only one.
INLINE F64 SumToOdd(F64 a, F64 b) {
  const F64 sum = a + b, part = sum - a;
  const F64 error = (a - (sum - part)) + (b - part);
  const U64 truncated = U64(sum) - ((U64(sum) ^ U64(error)) >> 63);
  return Magnitude(error) > 0 ? F64(truncated | 1) : sum;
}
