// The intrinsics that simd_avx512.h uses, one element at a time, for a processor without them.
#pragma once

#include <algorithm>
#include <cmath>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));

template <class T, class V>
T Get(const V& v, int i) {
  return Load<T>(reinterpret_cast<const char*>(&v) + i * sizeof(T));
}

// A function of these parameters whose result has the given value in each element `i`.
#define EACH(Result, T, name, parameters, value)                                   \
  inline Result name parameters {                                                  \
    T elements[sizeof(Result) / sizeof(T)];                                        \
    for (int i = 0; i < int(sizeof(Result) / sizeof(T)); ++i) elements[i] = value; \
    return Load<Result>(elements);                                                 \
  }

inline float Half(uint16_t h) {
  const int exponent = h >> 10 & 31, fraction = h & 1023;
  const float finite = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return std::copysign(exponent < 31 ? finite : fraction ? NAN : INFINITY, h >> 15 ? -1.f : 1.f);
}

inline float Bf16(uint32_t bits) { return Load<float>(&(bits <<= 16)); }

inline int Before(uint64_t mask, int i) { return __builtin_popcountll(mask & ((1ull << i) - 1)); }

template <class A, class B>
int32_t Dot(__m512i sum, __m512i a, __m512i b, int i) {
  int64_t total = Get<int32_t>(sum, i);
  for (int n = 4 / sizeof(A), j = n * i; j < n * (i + 1); ++j) total += Get<A>(a, j) * Get<B>(b, j);
  return total;
}

// Each 16 bytes take those of `a`, and then those of `b`.
template <class From, int kMost>
int Packed(__m512i a, __m512i b, int i) {
  constexpr int n = 16 / sizeof(From);
  return std::clamp<int>(Get<From>(i / n % 2 ? b : a, i / (2 * n) * n + i % n), 0, kMost);
}

inline uint64_t _mm512_movepi8_mask(__m512i a) {
  uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= uint64_t(Get<int8_t>(a, i) < 0) << i;
  return mask;
}

// clang-format off
EACH(__m512i, int32_t, _mm512_cvtepi8_epi32, (__m128i a), Get<int8_t>(a, i))
EACH(__m512i, uint8_t, _mm512_broadcast_i32x4, (__m128i a), Get<uint8_t>(a, i % 16))
EACH(__m512i, uint8_t, _mm512_shuffle_epi8, (__m512i a, __m512i b),
     Get<int8_t>(b, i) < 0 ? 0 : Get<uint8_t>(a, i / 16 * 16 + Get<uint8_t>(b, i) % 16))
EACH(__m512i, uint8_t, _mm512_unpacklo_epi8, (__m512i a, __m512i b),
     Get<uint8_t>(i % 2 ? b : a, i / 16 * 16 + i % 16 / 2))
EACH(__m512i, uint8_t, _mm512_unpackhi_epi8, (__m512i a, __m512i b),
     Get<uint8_t>(i % 2 ? b : a, i / 16 * 16 + 8 + i % 16 / 2))
EACH(__m512, float, _mm512_permutexvar_ps, (__m512i at, __m512 a), a[Get<uint32_t>(at, i) % 16])
EACH(__m512i, int32_t, _mm512_permutexvar_epi32, (__m512i at, __m512i a),
     Get<int32_t>(a, Get<uint32_t>(at, i) % 16))
EACH(__m512, float, _mm512_i32gather_ps, (__m512i at, const void* base, int scale),
     Load<float>(static_cast<const char*>(base) + Get<int32_t>(at, i) * scale))
EACH(__m512i, int32_t, _mm512_cvtepu8_epi32, (__m128i a), Get<uint8_t>(a, i))
EACH(__m512i, int32_t, _mm512_cvtepu16_epi32, (__m256i a), Get<uint16_t>(a, i))
EACH(__m512i, int16_t, _mm512_cvtepu8_epi16, (__m256i a), Get<uint8_t>(a, i))
EACH(__m256i, int16_t, _mm256_cvtepi8_epi16, (__m128i a), Get<int8_t>(a, i))
EACH(__m128i, uint8_t, _mm512_cvtepi32_epi8, (__m512i a), Get<int32_t>(a, i))
EACH(__m256i, uint16_t, _mm512_cvtepi32_epi16, (__m512i a), Get<int32_t>(a, i))
EACH(__m512i, uint16_t, _mm512_packus_epi32, (__m512i a, __m512i b), (Packed<int32_t, 65535>(a, b, i)))
EACH(__m512i, uint8_t, _mm512_packus_epi16, (__m512i a, __m512i b), (Packed<int16_t, 255>(a, b, i)))
EACH(__m512, float, _mm512_cvtph_ps, (__m256i a), Half(Get<uint16_t>(a, i)))
EACH(__m512i, int32_t, _mm512_cvtps_epi32, (__m512 a),
     std::fabs(a[i]) < 0x1p31f ? std::lrint(a[i]) : INT32_MIN)
EACH(__m256i, uint16_t, _mm256_slli_epi16, (__m256i a, int count), Get<uint16_t>(a, i) << count)
EACH(__m256i, uint16_t, _mm256_set1_epi16, (short value), value)
EACH(__m256i, long long, _mm256_and_si256, (__m256i a, __m256i b), a[i] & b[i])
EACH(__m512i, int32_t, _mm512_dpwssd_epi32, (__m512i sum, __m512i a, __m512i b),
     (Dot<int16_t, int16_t>(sum, a, b, i)))
EACH(__m512i, int32_t, _mm512_dpbusd_epi32, (__m512i sum, __m512i a, __m512i b),
     (Dot<uint8_t, int8_t>(sum, a, b, i)))
EACH(__m512i, int32_t, _mm512_madd_epi16, (__m512i a, __m512i b),
     (Dot<int16_t, int16_t>(__m512i{}, a, b, i)))
EACH(__m512i, int16_t, _mm512_maddubs_epi16, (__m512i a, __m512i b),
     std::clamp(Get<uint8_t>(a, 2 * i) * Get<int8_t>(b, 2 * i) +
                Get<uint8_t>(a, 2 * i + 1) * Get<int8_t>(b, 2 * i + 1), -32768, 32767))
EACH(__m512, float, _mm512_dpbf16_ps, (__m512 sum, __m512bh a, __m512bh b),
     sum[i] + Bf16(a[2 * i + 1]) * Bf16(b[2 * i + 1]) + Bf16(a[2 * i]) * Bf16(b[2 * i]))
EACH(__m512i, uint8_t, _mm512_maskz_expand_epi8, (uint64_t mask, __m512i a),
     mask >> i & 1 ? Get<uint8_t>(a, Before(mask, i)) : 0)
EACH(__m512i, int32_t, _mm512_maskz_expand_epi32, (uint16_t mask, __m512i a),
     mask >> i & 1 ? Get<int32_t>(a, Before(mask, i)) : 0)
// clang-format on
