// AVX-512 with BW, and with VNNI, BF16 and VBMI2 where present. See simd_portable.h.
#pragma once

#if !defined(__clang__)  // GCC 12 warns of its own intrinsics' undefined operands
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

constexpr char kInstructionSet[] = "avx512";
constexpr int kMostRows = 8;

INLINE U8 Repeated(const void* from) { return U8(_mm512_broadcast_i32x4(Load<__m128i>(from))); }

INLINE U8 Shuffle(U8 table, U8 index) {
  return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

INLINE U16 Zip(U8 low, U8 high, int half) {
  return U16(half ? _mm512_unpackhi_epi8(__m512i(low), __m512i(high))
                  : _mm512_unpacklo_epi8(__m512i(low), __m512i(high)));
}

INLINE F32 LookUp(const float* table, I32 index) {
  return _mm512_i32gather_ps(__m512i(index), table, 4);
}
INLINE F32 LookUpLowBits(F32 table, U32 index) {
  return _mm512_permutexvar_ps(__m512i(index), table);
}

INLINE U32 WidenBytes(const void* from) { return U32(_mm512_cvtepu8_epi32(Load<__m128i>(from))); }
INLINE U32 WidenWords(const void* from) { return U32(_mm512_cvtepu16_epi32(Load<__m256i>(from))); }
INLINE U16 BytesToWords(const void* from) { return U16(_mm512_cvtepu8_epi16(Load<__m256i>(from))); }
INLINE void StoreBytes(void* to, I32 v) { Store(to, _mm512_cvtepi32_epi8(__m512i(v))); }
INLINE void StoreWords(void* to, I32 v) { Store(to, _mm512_cvtepi32_epi16(__m512i(v))); }

INLINE U8 Narrowed(const I32 (&v)[4]) {
  const __m512i bytes = _mm512_packus_epi16(_mm512_packus_epi32(__m512i(v[0]), __m512i(v[1])),
                                            _mm512_packus_epi32(__m512i(v[2]), __m512i(v[3])));
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return U8(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

INLINE bool Any(I32 mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

INLINE F32 LoadFp16(const void* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

INLINE F32 LoadE4m3(const void* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(Load<__m128i>(from)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)));
}

INLINE I32 Round(F32 x) { return I32(_mm512_cvtps_epi32(x)); }

#if defined(__AVX512VNNI__)
constexpr int kDotChains = 4;

INLINE I32 DotPairs(I32 sum, I16 w, I16 x) {
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

typedef I32 QuadSum;
constexpr int64_t kQuadSumLimit = INT32_MAX;

INLINE QuadSum DotQuads(QuadSum sum, U8 w, U8 x) {
  return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

INLINE I32 Total(QuadSum sum) { return sum; }
#else
constexpr int kDotChains = 1;

INLINE I32 DotPairs(I32 sum, I16 w, I16 x) {
  return sum + I32(_mm512_madd_epi16(__m512i(w), __m512i(x)));
}

typedef I16 QuadSum;
constexpr int64_t kQuadSumLimit = 2 * INT16_MAX;  // each half of a lane takes half the products

INLINE QuadSum DotQuads(QuadSum sum, U8 w, U8 x) {
  return sum + I16(_mm512_maddubs_epi16(__m512i(w), __m512i(x)));
}

INLINE I32 Total(QuadSum sum) { return DotPairs(I32{}, sum, Splat<I16>(int16_t(1))); }
#endif

#if defined(__AVX512BF16__)
constexpr bool kHasBf16Dot = true;

// sum + w0 * x0 + w1 * x1 in each lane, for bf16.
INLINE F32 DotBf16(F32 sum, U32 w, U32 x) {
  return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x));
}
#else
constexpr bool kHasBf16Dot = false;
#endif

INLINE U8 Expand(const uint8_t*& from, U8 mask) {
  const uint64_t bits = _mm512_movepi8_mask(__m512i(mask));
#if defined(__AVX512VBMI2__)
  const U8 bytes = U8(_mm512_maskz_expand_epi8(bits, Load<__m512i>(from)));
  from += __builtin_popcountll(bits);
  return bytes;
#else
  uint8_t bytes[64];
  for (int i = 0; i < 64; i += 16) {
    StoreBytes(bytes + i, I32(_mm512_maskz_expand_epi32(bits >> i, __m512i(WidenBytes(from)))));
    from += __builtin_popcount(uint16_t(bits >> i));
  }
  return Load<U8>(bytes);
#endif
}
