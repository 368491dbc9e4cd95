// Scaled values to the codes of an element format, with the very bits of formats/rounding.py.
#pragma once

#include "simd/simd.h"

enum class Kind : int32_t { kFloat, kInteger, kTable };

// As `element_settings` in quant/native.py lists it.
struct Element {
  Kind kind;
  int32_t bits;
  int32_t least, largest;  // of integers; for floats, `largest` is the top value's bits
  int32_t mantissa_bits, lowest_exponent;  // of floats; the latter as a float32 exponent field
};

// `random_bits` of pallas_kernels/block_scaled/random.py, for consecutive counters.
class RandomWords {
 public:
  INLINE RandomWords(const uint32_t (&seed)[2], uint32_t first)
      : product_((Numbered(std::make_index_sequence<kLanes>()) + (first + seed[0])) * kFirst),
        second_word_(Splat<U32>(seed[1])) {}

  INLINE U32 Next() {
    U32 word = (product_ ^ product_ >> 16 ^ second_word_) * 0x21F0AAADu;
    word = (word ^ word >> 15) * 0x735A2D97u;
    product_ += kLanes * kFirst;  // so the first round needs no multiplication
    return word ^ word >> 15;
  }

 private:
  static constexpr uint32_t kFirst = 0x9E3779B1u;

  template <size_t... Lane>
  static INLINE U32 Numbered(std::index_sequence<Lane...>) {
    return U32{Lane...};
  }

  U32 product_;
  const U32 second_word_;
};

// The code of a magnitude in a float format with no top exponent. It is rounded up if adding
// `increment` to the bits that are dropped carries out of them.
INLINE I32 RoundedByCarry(I32 magnitude, U32 increment, int mantissa_bits, int lowest_exponent) {
  const I32 exponent = Min(magnitude >> 23, Splat<I32>(lowest_exponent));
  const U32 significand = U32(magnitude - (exponent << 23)) + (1 << 23);
  const I32 distance = Min(23 - mantissa_bits + lowest_exponent - exponent, Splat<I32>(62));
  const U32 shift = U32(Min(distance, Splat<I32>(31)));
  const U32 kept = ~U32{} << shift;
  return I32(((significand >> (U32(distance) - shift)) + (increment & ~kept)) >> shift);
}

// The code of a magnitude in a float element, without its sign. NaN saturates, as infinity does.
template <bool stochastic>
INLINE I32 FloatCode(const Element& e, I32 magnitude, RandomWords& random) {
  const I32 clamped = Min(magnitude, Splat<I32>(e.largest));
  if constexpr (stochastic) {
    return RoundedByCarry(clamped, random.Next(), e.mantissa_bits, e.lowest_exponent);
  } else {
    // Adding a float whose last place is the element's rounds to a multiple of that. Its own last
    // places take the bias off the code.
    const int shift = 23 - e.mantissa_bits;
    const int32_t to_magic = (shift << 23) + (-(e.lowest_exponent << e.mantissa_bits) & 255);
    const I32 binade = Max(clamped & kInfinity, Splat<I32>(e.lowest_exponent << 23));
    return (I32(F32(clamped) + F32(binade + to_magic)) + (binade >> Splat<I32>(shift))) & 255;
  }
}

INLINE I32 WithSign(const Element& e, I32 code, I32 value) {
  return code | (value >> 31 & 1 << (e.bits - 1));
}

// The float `value` as an integer, whose magnitude is at most the whole number `most`, up to 512.
template <bool stochastic>
INLINE I32 Whole(I32 value, float most, RandomWords& random) {
  const I32 clamped = Min(value & kMagnitude, I32(Splat<F32>(most)));
  if constexpr (stochastic) {
    // Small integers are the subnormals of a float whose last place is 1.
    const I32 negative = value >> 31;
    return (RoundedByCarry(clamped, random.Next(), 8, 127 + 8) ^ negative) - negative;
  } else {
    return Round(F32(clamped | (value & ~kMagnitude)));
  }
}

INLINE I32 IntegerCode(const Element& e, I32 whole) {
  return Min(Max(whole, Splat<I32>(e.least)), Splat<I32>(e.largest)) & ((1 << e.bits) - 1);
}

// Stores a vector of 4-bit codes in half as many bytes.
INLINE void StoreNibbles(void* to, U8 codes) {
  typedef uint8_t Half __attribute__((vector_size(kVectorBytes / 2)));
  const U16 pairs = U16(codes);
  Store(to, __builtin_convertvector(pairs | pairs >> 4, Half));
}
