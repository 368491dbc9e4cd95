// AVX2 with FMA and F16C. simd_portable.h says what each operation does.
#pragma once

#include <immintrin.h>

constexpr char kInstructionSet[] = "avx2";
constexpr int kMostRows = 6;
constexpr int kDotChains = 1;
constexpr bool kHasBf16Dot = false;

INLINE U8 Repeated(const void* from) {
  return U8(_mm256_broadcastsi128_si256(Load<__m128i>(from)));
}

INLINE U8 Shuffle(U8 table, U8 index) {
  return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

INLINE U16 Zip(U8 low, U8 high, int half) {
  return U16(half ? _mm256_unpackhi_epi8(__m256i(low), __m256i(high))
                  : _mm256_unpacklo_epi8(__m256i(low), __m256i(high)));
}

INLINE U32 Zip(U16 low, U16 high, int half) {
  return U32(half ? _mm256_unpackhi_epi16(__m256i(low), __m256i(high))
                  : _mm256_unpacklo_epi16(__m256i(low), __m256i(high)));
}

INLINE F32 LookUp(const float* table, I32 index) {
  return _mm256_i32gather_ps(table, __m256i(index), 4);
}

INLINE __m128i LoadEightBytes(const void* from) { return _mm_cvtsi64_si128(Load<int64_t>(from)); }
INLINE U32 WidenBytes(const void* from) { return U32(_mm256_cvtepu8_epi32(LoadEightBytes(from))); }
INLINE U32 WidenWords(const void* from) { return U32(_mm256_cvtepu16_epi32(Load<__m128i>(from))); }
INLINE U16 BytesToWords(const void* from) { return U16(_mm256_cvtepu8_epi16(Load<__m128i>(from))); }

INLINE __m128i Words(I32 v) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                          _mm256_extracti128_si256(__m256i(v), 1));
}

INLINE void StoreBytes(void* to, I32 v) {
  Store(to, _mm_cvtsi128_si64(_mm_packus_epi16(Words(v), Words(v))));
}

INLINE void StoreWords(void* to, I32 v) { Store(to, Words(v)); }

INLINE U8 Narrowed(const I32 (&v)[4]) {
  const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(__m256i(v[0]), __m256i(v[1])),
                                            _mm256_packus_epi32(__m256i(v[2]), __m256i(v[3])));
  return U8(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE bool Any(I32 mask) { return _mm256_movemask_epi8(__m256i(mask)); }

INLINE F32 LoadFp16(const void* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

INLINE F32 LoadE4m3(const void* from) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(LoadEightBytes(from)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(~0x4000)));
}

INLINE I32 Round(F32 x) { return I32(_mm256_cvtps_epi32(x)); }

INLINE I32 DotPairs(I32 sum, I16 w, I16 x) {
  return sum + I32(_mm256_madd_epi16(__m256i(w), __m256i(x)));
}

typedef I16 QuadSum;
constexpr int64_t kQuadSumLimit = 2 * INT16_MAX;  // each half of a lane takes half the products

INLINE QuadSum DotQuads(QuadSum sum, U8 w, U8 x) {
  return sum + I16(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
}

INLINE I32 Total(QuadSum sum) { return I32(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

INLINE U8 Expand(const uint8_t*& from, U8 mask) {
  const uint32_t bits = _mm256_movemask_epi8(__m256i(mask));
  const __m256i bytes = _mm256_set_m128i(Load<__m128i>(from + __builtin_popcount(bits & 0xFFFF)),
                                         Load<__m128i>(from));
  from += __builtin_popcount(bits);
  // Running counts: within a lane by one product, as 255 times this is 0x01010101, then across.
  U8 count = U8(U32(mask) * 0xFBFCFDFFu);
  count += Shuffle(
      count, U8(_mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B)));
  count += Shuffle(count, U8(_mm256_setr_epi64x(-1, 0x0707070707070707, -1, 0x0707070707070707)));
  return Shuffle(U8(bytes), count + mask) & mask;
}
