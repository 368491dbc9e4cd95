// Any processor: short loops that the compiler vectorizes. This file defines each operation.
#pragma once

constexpr char kInstructionSet[] = "portable";
constexpr int kMostRows = 6;   // of a tile, whose sums stay in registers
constexpr int kDotChains = 1;  // sums that hide the latency of an integer dot
constexpr bool kHasBf16Dot = false;

template <class V, class Element>
INLINE V Each(Element element) {
  V v{};
  UNROLLED for (size_t i = 0; i < sizeof v / sizeof v[0]; ++i) v[i] = element(i);
  return v;
}

// 16 bytes, repeated to fill a vector.
INLINE U8 Repeated(const void* from) { return Load<U8>(from); }

// Within each 16 bytes: table[index], for indices under 16.
INLINE U8 Shuffle(U8 table, U8 index) {
#if defined(__clang__)
  return Each<U8>([&](int i) { return table[index[i]]; });
#else
  return __builtin_shuffle(table, index);
#endif
}

// Within each 16 bytes: the first or the second half of each operand, interleaved.
INLINE U16 Zip(U8 low, U8 high, int half) {
  return U16(
      Each<U8>([&](int i) { return i % 2 ? high[8 * half + i / 2] : low[8 * half + i / 2]; }));
}

INLINE U32 Zip(U16 low, U16 high, int half) {
  return U32(
      Each<U16>([&](int i) { return i % 2 ? high[4 * half + i / 2] : low[4 * half + i / 2]; }));
}

INLINE F32 LookUp(const float* table, I32 index) {
  return Each<F32>([&](int i) { return table[index[i]]; });
}

// One narrow integer to a lane, from memory and back. Stored ones must fit.
INLINE U32 WidenBytes(const void* from) {
  return Each<U32>([&](int i) { return static_cast<const uint8_t*>(from)[i]; });
}

INLINE U32 WidenWords(const void* from) {
  return Each<U32>([&](int i) { return Load<uint16_t>(static_cast<const char*>(from) + 2 * i); });
}

INLINE U16 BytesToWords(const void* from) {
  return Each<U16>([&](int i) { return static_cast<const uint8_t*>(from)[i]; });
}

INLINE void StoreBytes(void* to, I32 v) {
  for (int i = 0; i < kLanes; ++i) static_cast<uint8_t*>(to)[i] = v[i];
}

INLINE void StoreWords(void* to, I32 v) {
  for (int i = 0; i < kLanes; ++i) Store(static_cast<char*>(to) + 2 * i, uint16_t(v[i]));
}

INLINE U8 Narrowed(const I32 (&v)[4]) {
  return Each<U8>([&](int i) { return v[i / kLanes][i % kLanes]; });
}

// Subnormals count, as they do in the hardware's conversion.
INLINE F32 FromFp16(U32 half) {
  const I32 magnitude = I32(half & 0x7FFF), normal = (magnitude << 13) + (112 << 23);
  const I32 large = magnitude >= 0x7C00 ? normal | 0x7F800000 : normal;
  return F32(U32(magnitude < 0x400 ? I32(ToFloat(magnitude) * 0x1p-24f) : large) |
             half >> 15 << 31);
}

// Whether a comparison holds in any lane.
INLINE bool Any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE F32 LoadFp16(const void* from) { return FromFp16(WidenWords(from)); }

// E4M3 bytes, 256 times too small: moved into a float16, they need no change of exponent.
INLINE F32 LoadE4m3(const void* from) {
  const U32 code = WidenBytes(from);
  return FromFp16((code + (code & 0x80)) << 7);
}

// To nearest even, for magnitudes under 2^22.
INLINE I32 Round(F32 x) { return I32(x + 0x1.8p23f) - 0x4B400000; }

// sum + w0 * x0 + w1 * x1 in each lane, for int16.
INLINE I32 DotPairs(I32 sum, I16 w, I16 x) {
  return sum + (I32(U32(w) << 16) >> 16) * (I32(U32(x) << 16) >> 16) +
         (I32(w) >> 16) * (I32(x) >> 16);
}

// The same for four unsigned and four signed bytes. A QuadSum holds magnitudes up to the limit.
typedef I32 QuadSum;
constexpr int64_t kQuadSumLimit = INT32_MAX;

INLINE QuadSum DotQuads(QuadSum sum, U8 w, U8 x) {
  UNROLLED for (int i = 0; i < 32; i += 8) sum +=
      I32(U32(w) >> i & 255) * (I32(U32(x) << (24 - i)) >> 24);
  return sum;
}

INLINE I32 Total(QuadSum sum) { return sum; }

// The next bytes of `from` where `mask` is set, and zero elsewhere. May read a vector's length.
INLINE U8 Expand(const uint8_t*& from, U8 mask) {
  return Each<U8>([&](int i) {
    const uint8_t byte = *from & mask[i];
    from += mask[i] & 1;
    return byte;
  });
}
