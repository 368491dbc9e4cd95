// From a panel's bytes to vectors that have one column in each lane.
//
// `c` picks one of the panel's two vectors. Within a step, a decoder gives input `k` as Floats,
// inputs `2p` and `2p + 1` as Pairs, or four inputs as Quads. Calls that need the same bytes are
// inlined side by side, so the compiler does that work once. Start comes before the first step,
// with room for 32 vectors, and Begin before each one.
#pragma once

#include "product.h"

INLINE void PrefetchAhead(const uint8_t* at) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + 2048));
}

// A plane with `Width` bits for each weight. Each step is shared evenly among its streams.
template <int Width>
struct Plane {
  static constexpr int kVectors = std::max(Width, 2);  // of a step, or for one bit of two steps
  static constexpr int kStreams = std::min(kVectors, 4);
  static constexpr int kShare = kVectors / kStreams * kVectorBytes;
  const uint8_t* data;
  int64_t stride;

  Plane(const Product&, const Panel& panel, int index = 0)
      : data(panel.planes[index]), stride(panel.strides[index]) {}
  static constexpr int bits() { return Width; }

  // Where a step's bytes from `offset` on lie.
  INLINE const uint8_t* At(int64_t step, int offset) const {
    return data + (step >> (Width == 1)) * kShare + offset / kShare * stride + offset % kShare;
  }

  INLINE void Start(int64_t /*step*/, U16* /*room*/) {}

  INLINE void Begin(int64_t step) const {
    UNROLLED for (int i = 0; i < kStreams * kShare; i += std::min(kShare, 64)) {
      PrefetchAhead(At(step, i));
    }
  }

  // Each code lies in its byte from bit `Lowest` on.
  template <int Lowest = 0>
  INLINE U8 Codes(int64_t step, int quad, int c) const {
    U16 word = Load<U16>(At(step, (Width * quad / 8 * 2 + c) * kVectorBytes));
    if constexpr (Width == 1) word = U16(U32(word) >> step % 2 * 4);
    const int down = Width * quad % 8 - Lowest;
    return U8(down < 0 ? word << -down : word >> down) & uint8_t(((1 << Width) - 1) << Lowest);
  }
};

// Codes of any width up to 8, as a plane for each of the width's binary digits.
struct Planes {
  int width;
  Plane<8> eight;
  Plane<4> four;
  Plane<2> two;
  Plane<1> one;
  U8 codes[8];

  Planes(const Product& p, const Panel& panel)
      : width(p.bits),
        eight(p, panel),
        four(p, panel),
        two(p, panel, width >> 2 & 1),
        one(p, panel, (width >> 2 & 1) + (width >> 1 & 1)) {}
  int bits() const { return width; }

  INLINE void Start(int64_t, U16*) {}

  INLINE void Begin(int64_t step) {
    UNROLLED for (U8& each : codes) each = U8{};
    if (width & 8) Append(eight, step);
    if (width & 4) Append(four, step);
    if (width & 2) Append(two, step);
    if (width & 1) Append(one, step);
  }

  template <int Width>
  INLINE void Append(const Plane<Width>& plane, int64_t step) {
    plane.Begin(step);
    UNROLLED for (int i = 0; i < 8; ++i) {
      codes[i] = U8(U16(codes[i]) << Width) | plane.Codes(step, i / 2, i % 2);
    }
  }

  INLINE U8 Codes(int64_t, int quad, int c) const { return codes[2 * quad + c]; }
};

// The same for two planes whose widths are known, which spares the branches and half the shifts.
template <int High, int Low>
struct TwoPlanes {
  Plane<High> high;
  Plane<Low> low;

  TwoPlanes(const Product& p, const Panel& panel) : high(p, panel), low(p, panel, 1) {}

  INLINE void Start(int64_t, U16*) {}
  INLINE void Begin(int64_t step) const { high.Begin(step), low.Begin(step); }

  INLINE U8 Codes(int64_t step, int quad, int c) const {
    return high.template Codes<Low>(step, quad, c) | low.Codes(step, quad, c);
  }
};

INLINE I16 PairOfBytes(U8 quads, int pair) {
  return I16(pair ? U16(quads) >> 8 : U16(quads) & 255);
}

// Which byte of its lane holds input `k`.
constexpr int ByteOf(int k) { return k / 2 % 2 + k % 2 * 2; }

// Unsigned integers.
template <class Source>
struct Integers : Source {
  using Source::Source;
  INLINE U8 Quads(int64_t step, int quad, int c) const { return this->Codes(step, quad, c); }
  INLINE I16 Pairs(int64_t step, int p, int c) const {
    return PairOfBytes(Quads(step, p / 2, c), p % 2);
  }
};

// 16 values that are small multiples of one unit, such as E2M1's.
struct ByteTable : Plane<4> {
  U8 table;

  ByteTable(const Product& p, const Panel& panel) : Plane(p, panel), table(Repeated(panel.table)) {}
  INLINE U8 Quads(int64_t step, int quad, int c) const {
    return Shuffle(table, Codes(step, quad, c));
  }
  INLINE I16 Pairs(int64_t step, int p, int c) const {
    return PairOfBytes(Quads(step, p / 2, c), p % 2);
  }
};

// Any 16 floats. Without an instruction for that, each of their four bytes is looked up in turn.
struct FloatTable : Plane<4> {
  const uint8_t* table;  // the floats, and then the same by byte

  FloatTable(const Product& p, const Panel& panel) : Plane(p, panel), table(panel.table) {}

#if defined(NUMFMT_AVX512)
  INLINE F32 Floats(int64_t step, int k, int c) const {
    const U32 word = Load<U32>(At(step, (k / 8 * 2 + c) * kVectorBytes));
    return LookUpLowBits(floats, word >> (8 * ByteOf(k) + k / 4 % 2 * 4));
  }

  const F32 floats = Load<F32>(table);
#else
  INLINE F32 Floats(int64_t step, int k, int c) const {
    static constexpr uint8_t kByInput[] = {0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15};
    const U8 word = Shuffle(Load<U8>(At(step, (k / 8 * 2 + c) * kVectorBytes)), Repeated(kByInput));
    const U8 codes = U8(U16(word) >> k / 4 % 2 * 4) & 15;
    const auto byte = [&](int i) { return Shuffle(bytes[i], codes); };
    return F32(Zip(Zip(byte(0), byte(1), k / 2 % 2), Zip(byte(2), byte(3), k / 2 % 2), k % 2));
  }

  const U8 bytes[4] = {Repeated(table + 64), Repeated(table + 80), Repeated(table + 96),
                       Repeated(table + 112)};
#endif
};

// Floats that fit float16 but for their bias. The hardware widens those, subnormals included.
// It is fastest from memory that was written a while ago, so each step is decoded one step early.
template <class Source>
struct SmallFloats {
  Source source;
  const int last, shift;
  const int16_t mask;
  U16* halves = nullptr;  // two steps of them

  SmallFloats(const Product& p, const Panel& panel)
      : source(p, panel),
        last(p.steps - 1),
        shift(5 - p.exponent_bits),
        mask(0x8000 | ((1 << (p.bits - 1)) - 1) << (16 - p.bits - shift)) {}

  INLINE void Start(int64_t step, U16* room) { Decode(step, (halves = room) + (step & 1) * 16); }
  INLINE void Begin(int64_t step) {
    Decode(std::min<int64_t>(step + 1, last), halves + (~step & 1) * 16);
  }

  INLINE void Decode(int64_t step, U16* to) {
    source.Begin(step);
    UNROLLED for (int i = 0; i < 16; ++i) {
      const U16 top = U16(source.Codes(step, i / 4, i % 2))
                      << ((i / 2 % 2 ? 8 : 16) - source.bits());
      to[i] = U16(I16(top) >> shift & mask);
    }
  }

  INLINE F32 Floats(int64_t step, int k, int c) const {
    const U16* pair = halves + (step & 1) * 16 + k / 2 * 2 + c;
    return LoadFp16(reinterpret_cast<const char*>(pair) + k % 2 * kVectorBytes / 2);
  }
};

// Any format of up to 8 bits.
struct Table : Planes {
  const float* table;

  Table(const Product& p, const Panel& panel)
      : Planes(p, panel), table(reinterpret_cast<const float*>(panel.table)) {}

  INLINE F32 Floats(int64_t step, int k, int c) const {
    return LookUp(table, I32(U32(Codes(step, k / 4, c)) >> 8 * ByteOf(k) & 255));
  }
};

INLINE F32 LoadFp32(const void* from) { return Load<F32>(from); }

template <int Bytes, F32 (*Widen)(const void*)>
struct Dense : Plane<8 * Bytes> {
  using Plane<8 * Bytes>::Plane;

  INLINE F32 Floats(int64_t step, int k, int c) const {
    return Widen(this->At(step, (k * kPanel + c * kLanes) * Bytes));
  }
};

// The first tier of the tiered code, joined to the later ones. Steps must come in order.
struct Ranks {
  const uint8_t *fields, *&later;
  U8 codes[8];

  Ranks(const Product&, const Panel& panel, int) : fields(panel.planes[1]), later(panel.later) {}

  INLINE void Begin(int64_t step) {
    const uint8_t *from = fields + step * 2 * kVectorBytes, *next = later;
    PrefetchAhead(from);
    UNROLLED for (int i = 0; i < 8; ++i) {
      const U8 field = TierFields(from, i * kVectorBytes);
      codes[i] = field + Expand(next, U8(field == 3));
    }
    later = next;
  }

  INLINE U8 Codes(int64_t, int quad, int c) const { return codes[2 * quad + c]; }
};

// bf16 as a byte of sign and mantissa, and a code for the exponent's low and high byte.
template <class Exponents>
struct Lossless {
  Plane<8> plain;
  Exponents exponents;
  U8 low, high;

  Lossless(const Product& p, const Panel& panel)
      : plain(p, panel),
        exponents(p, panel, 1),
        low(Repeated(panel.table)),
        high(Repeated(panel.table + 16)) {}

  INLINE void Start(int64_t, U16*) {}
  INLINE void Begin(int64_t step) { plain.Begin(step), exponents.Begin(step); }

  INLINE F32 Floats(int64_t step, int k, int c) const {
    const U8 byte = plain.Codes(step, k / 4, c), codes = exponents.Codes(step, k / 4, c);
    const U32 pair = U32(
        Zip(Shuffle(low, codes) | (byte & 0x7F), Shuffle(high, codes) | (byte & 0x80), k / 2 % 2));
    return F32(k % 2 ? pair & 0xFFFF0000 : pair << 16);
  }
};
