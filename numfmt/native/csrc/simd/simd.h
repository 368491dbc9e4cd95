// Vectors of 32-bit lanes. Each instruction set adds what vector extensions cannot say.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512BW__)
#if !defined(NUMFMT_AVX2) && !defined(NUMFMT_PORTABLE) && !defined(NUMFMT_AVX512)
#define NUMFMT_AVX512
#endif
#elif defined(NUMFMT_AVX512)
#error "this processor lacks AVX-512 with BW"
#endif

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#if !defined(NUMFMT_AVX2) && !defined(NUMFMT_PORTABLE) && !defined(NUMFMT_AVX512)
#define NUMFMT_AVX2
#endif
#elif defined(NUMFMT_AVX2)
#error "this processor lacks AVX2"
#endif

#if defined(NUMFMT_AVX512)
constexpr int kLanes = 16;
#elif defined(NUMFMT_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectorBytes = 4 * kLanes;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef int16_t I16 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes)));
typedef uint8_t U8 __attribute__((vector_size(kVectorBytes)));

template <class T>
INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every value as it is, -0 too, so the compiler only broadcasts.
template <class V, class T>
INLINE V Splat(T value) {
  return value - V{};
}

INLINE F32 ToFloat(I32 whole) { return __builtin_convertvector(whole, F32); }

// In a register, at this point of the program. Left to reorder a tile's work, compilers spill.
template <class V>
INLINE V Pinned(V v) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(v));
#elif defined(__x86_64__) && (defined(__AVX512F__) || !defined(NUMFMT_AVX512))
  asm volatile("" : "+v"(v));
#endif
  return v;
}

#if defined(NUMFMT_AVX512)
#include "simd/simd_avx512.h"
#elif defined(NUMFMT_AVX2)
#include "simd/simd_avx2.h"
#else
#include "simd/simd_portable.h"
#endif

constexpr int32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000;

template <class V>
INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

template <int Distance, class V, size_t... Lane>
INLINE V Swapped(V v, std::index_sequence<Lane...>) {
  return V{v[Lane ^ Distance]...};
}

template <int Distance = kLanes / 2, class V, class Combine>
INLINE auto Fold(V v, Combine combine) {
  v = combine(v, Swapped<Distance>(v, std::make_index_sequence<kLanes>()));
  if constexpr (Distance == 1) {
    return v[0];
  } else {
    return Fold<Distance / 2>(v, combine);
  }
}

template <int Bit, class V, size_t... Lane>
INLINE V Blended(V a, V b, std::index_sequence<Lane...>) {
  return V{(Lane & Bit ? b : a)[Lane]...};
}

// Lane i is the fold of v[i]. It overwrites `v`.
template <int Count = kLanes / 2, class V, class Combine>
INLINE V FoldEach(V* v, Combine combine) {
  constexpr std::make_index_sequence<kLanes> kEach;
  UNROLLED for (int i = 0; i < Count; ++i) {
    const V a = v[i], b = v[i + Count];
    v[i] = combine(Blended<Count>(a, b, kEach), Swapped<Count>(Blended<Count>(b, a, kEach), kEach));
  }
  if constexpr (Count == 1) {
    return v[0];
  } else {
    return FoldEach<Count / 2>(v, combine);
  }
}

// Lane `Lane ^ Distance` of `a` and lane `Lane` of `b` trade places, where `Lane` lacks that bit.
template <int Distance, class V, size_t... Lane>
INLINE void Exchange(V& a, V& b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  const V low =
      __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane - Distance : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Distance ? kLanes + Lane : Lane + Distance)...);
#else
  const V low =
      __builtin_shuffle(a, b, U32{(Lane & Distance ? kLanes + Lane - Distance : Lane)...});
  b = __builtin_shuffle(a, b, U32{(Lane & Distance ? kLanes + Lane : Lane + Distance)...});
#endif
  a = low;
}

// Transposes a square of 32-bit words: lane j of v[i] becomes lane i of v[j].
template <int Distance = kLanes / 2, class V>
INLINE void Transpose(V (&v)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (!(i & Distance))
      Exchange<Distance>(v[i], v[i + Distance], std::make_index_sequence<kLanes>());
  }
  if constexpr (Distance > 1) Transpose<Distance / 2>(v);
}

template <class V>
INLINE auto Sum(V v) {
  return Fold(v, [](V a, V b) { return a + b; });
}

template <class V>
INLINE auto Largest(V v) {
  return Fold(v, [](V a, V b) { return Max(a, b); });
}

INLINE F32 LoadBf16(const void* from) { return F32(WidenWords(from) << 16); }

// To nearest even, in the low half of each lane.
INLINE I32 ToBf16(F32 x) {
  const U32 bits = U32(x), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return I32((x == x ? rounded : bits | 0x400000) >> 16);
}
