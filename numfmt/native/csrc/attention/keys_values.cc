#include "attention/keys_values.h"

namespace sdpa {

namespace {

constexpr int kCodes = 256;

INLINE I32 SignedBytes(const uint8_t* from) {
#if defined(NUMFMT_AVX512)
  return I32(_mm512_cvtepi8_epi32(Load<__m128i>(from)));
#elif defined(NUMFMT_AVX2)
  return I32(_mm256_cvtepi8_epi32(LoadEightBytes(from)));
#else
  return I32(WidenBytes(from) << 24) >> 24;
#endif
}

// A 4-bit code in the low bits of each lane, under bits that mean nothing.
template <size_t... Lane>
INLINE U32 Nibbles(const uint8_t* from, std::index_sequence<Lane...>) {
#if defined(NUMFMT_AVX512)
  const U32 words = U32(_mm512_mask_blend_epi32(0xFF00, _mm512_set1_epi32(Load<int32_t>(from)),
                                                _mm512_set1_epi32(Load<int32_t>(from + 4))));
#else
  const U32 words = Splat<U32>(kLanes < 8 ? uint32_t(Load<uint16_t>(from)) : Load<uint32_t>(from));
#endif
  return words >> U32{Lane % 8 * 4 ...};
}

INLINE U32 Nibbles(const uint8_t* from) {
  return Nibbles(from, std::make_index_sequence<kLanes>());
}

INLINE F32 LookUpNibbles(const float* table, U32 index) {
#if defined(NUMFMT_AVX512)
  return LookUpLowBits(Load<F32>(table), index);
#elif defined(NUMFMT_AVX2)
  const F32 low = _mm256_permutevar8x32_ps(Load<F32>(table), __m256i(index));
  const F32 high = _mm256_permutevar8x32_ps(Load<F32>(table + 8), __m256i(index));
  return _mm256_blendv_ps(low, high, F32(index << 28));
#else
  return LookUp(table, I32(index & 15));
#endif
}

// Code `index` of a stream whose first code takes the lowest bits.
INLINE int CodeAt(const uint8_t* stream, int64_t index, int bits) {
  const int64_t byte = index * bits >> 3, shift = index * bits & 7;
  const int next = shift + bits > 8 ? stream[byte + 1] : 0;
  return (stream[byte] | next << 8) >> shift & ((1 << bits) - 1);
}

bool Broadcasts(const Array& leaf, const Array& codes) {
  const auto fits = [&](int axis) {
    return leaf.shape[axis] == 1 || leaf.shape[axis] == codes.shape[axis];
  };
  return leaf.shape[0] && codes.shape[0] % leaf.shape[0] == 0 && fits(1) && fits(2);
}

}  // namespace

Packed::Packed(const Leaves& leaves, const Array& tables, const Storage& storage, int64_t width)
    : leaves_(leaves), storage_(storage), tables_(tables.as<float>()), width_(width) {
  const auto& [codes, scales, zeros] = leaves;
  const Storage::Codes kind = storage.codes;
  Require(kind >= Storage::kFloat32 && kind <= Storage::kTable && storage.block > 0, "a scheme");
  blocks_ = Ceil(width, storage.block);
  const bool dense = kind <= Storage::kFp16;
  const int bits[] = {32, 16, 16, 8, 8, 4, std::clamp(storage.bits, 1, 8)};
  const Type types[] = {Type::kF32, Type::kBf16, Type::kF16};
  const bool typed = dense ? codes.type == types[kind] || codes.type == Type::kU16  //
                           : codes.type == Type::kU8;
  Require(typed && storage.bits == bits[kind] && codes.size() &&
              codes.row_bytes() == Ceil(width * storage.bits, 8),
          "the keys or the values");
  Require(dense || (tables.type == Type::kF32 && tables.size() && tables.columns() == 2 * kCodes),
          "the values of codes");
  const bool floats = scales.IsFloat32OrBf16() || scales.type == Type::kF16;
  Require(!scales.size() || (!dense && (floats || scales.item_bytes == 1) &&
                             scales.columns() == blocks_ && Broadcasts(scales, codes)),
          "the scales of the keys or the values");
  Require(!zeros.size() || (!dense && zeros.type == Type::kU8 && Broadcasts(zeros, codes) &&
                            zeros.columns() == Ceil(blocks_ * storage.bits, 8)),
          "the zero points of the keys or the values");
}

Packed::Run Packed::From(const Array& leaf, int64_t batch, int64_t group, int64_t first) const {
  const int64_t inner = leaf.shape[2] > 1, outer = leaf.shape[1] > 1 ? leaf.shape[2] : 0;
  const int64_t by_group = storage_.heads_first ? outer : inner;
  const int64_t by_position = storage_.heads_first ? inner : outer;
  // Under vmap, a leaf that a batch shares has one entry for each run of sequences.
  const int64_t own =
      leaf.shape[0] == this->batch() ? batch : batch * leaf.shape[0] / this->batch();
  return {leaf.row(own * leaf.shape[1] * leaf.shape[2] + group * by_group + first * by_position),
          by_position * leaf.row_bytes()};
}

Prefetcher Packed::Ahead(int64_t batch, int64_t group, int64_t first, int64_t count) const {
  if (count <= 0) return {};
  for (const Array* leaf : {&leaves_.scales, &leaves_.zeros}) {
    if (!leaf->size()) continue;
    const Run run = From(*leaf, batch, group, first);
    for (int64_t i = 0; i < count * run.stride; i += 64) __builtin_prefetch(run.data + i, 0, 2);
  }
  const Run run = From(leaves_.codes, batch, group, first);
  return {run.data, run.stride, leaves_.codes.row_bytes(), count};
}

void Packed::DecodeScales(Run run, int count, float* steps) const {
  const int64_t blocks = blocks_, total = count * blocks;
  const auto each = [&](auto stored, auto decode) {
    const int64_t rows = run.stride == blocks * int64_t(sizeof stored) ? 1 : count;
    const int64_t length = total / rows;
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t* from = run.data + row * run.stride;
      for (int64_t i = 0; i < length; ++i)
        Store(steps + row * length + i, decode(Load<decltype(stored)>(from + i * sizeof stored)));
    }
  };
  const Type type = leaves_.scales.type;
  if (type == Type::kF32) {
    if (run.stride == 4 * blocks) return void(std::memcpy(steps, run.data, 4 * total));
    each(float{}, [](float scale) { return scale; });
  } else if (type == Type::kBf16) {
    each(uint16_t{}, [](uint32_t code) { return code << 16; });
  } else if (type == Type::kF16) {
    each(uint16_t{}, [](uint16_t code) {
      const U16 codes = Splat<U16>(code);
      return LoadFp16(&codes)[0];
    });
  } else {
    each(uint8_t{}, [table = tables_ + kCodes](uint8_t code) { return table[code]; });
  }
}

void Packed::DecodeZeros(Run run, int count, float* zeros) const {
  const int64_t blocks = blocks_;
  const int bits = storage_.bits, mask = (1 << bits) - 1;
  for (int row = 0; row < count; ++row) {
    const uint8_t* codes = run.data + row * run.stride;
    zeros[row * blocks] = tables_[*codes & mask];
    for (int64_t i = 1; i < blocks; ++i) zeros[row * blocks + i] = tables_[CodeAt(codes, i, bits)];
  }
}

// One value at a time, for any width, block and element.
void Packed::DecodeAny(Run run, int count, float* tile) const {
  const float *steps = tile + kKeys * padded(), *zeros = steps + kKeys * blocks_;
  for (int row = 0; row < count; ++row) {
    const uint8_t* codes = run.data + row * run.stride;
    float* to = tile + row * padded();
    std::fill(to + width_, to + padded(), 0.f);
    if (storage_.codes == Storage::kFloat32) {
      std::memcpy(to, codes, 4 * width_);
    } else if (storage_.bits == 16) {
      for (int64_t i = 0; i < width_; ++i) {
        const U16 code = Splat<U16>(Load<uint16_t>(codes + 2 * i));
        to[i] = (storage_.codes == Storage::kBf16 ? LoadBf16(&code) : LoadFp16(&code))[0];
      }
    } else {
      for (int64_t block = 0, i = 0; block < blocks_; ++block) {
        const float step = steps[row * blocks_ + block], zero = zeros[row * blocks_ + block];
        for (const int64_t end = std::min(i + storage_.block, width_); i < end; ++i)
          to[i] = (tables_[CodeAt(codes, i, storage_.bits)] - zero) * step;
      }
    }
  }
}

// `elements(codes, i)` gives a vector of a row's elements, from number i on.
template <bool has_zero, class Elements>
INLINE void Packed::DecodeVectors(Run run, int count, float* tile, Elements elements) const {
  const int64_t width = width_, block = storage_.block;
  const float *steps = tile + kKeys * width, *zeros = steps + kKeys * blocks_;
  const auto in_runs_of = [&](auto vectors) {
    constexpr int kRun = decltype(vectors)::value * kLanes;
    for (int row = 0; row < count; ++row, tile += width) {
      const uint8_t* codes = run.data + row * run.stride;
      for (int64_t i = 0; i < width; ++steps, ++zeros) {
        const float step = *steps, zero = has_zero ? *zeros : 0;
        for (const int64_t end = std::min(i + block, width); i < end; i += kRun) {
          UNROLLED for (int j = 0; j < kRun; j += kLanes) {
            const F32 element = elements(codes, i + j);
            Store(tile + i + j, (has_zero ? element - zero : element) * step);
          }
        }
      }
    }
  };
  if ((width | block) % 64 == 0) return in_runs_of(std::integral_constant<int, 64 / kLanes>());
  in_runs_of(std::integral_constant<int, 16 / kLanes>());
}

void Packed::Decode(int64_t batch, int64_t group, int64_t first, int count, float* tile) const {
  float *steps = tile + kKeys * padded(), *zeros = steps + kKeys * blocks_;
  const auto fill = [&](float* to, float value) {
    for (int64_t i = 0; i < count * blocks_; i += kLanes) Store(to + i, Splat<F32>(value));
  };
  fill(steps, 1), fill(zeros, storage_.zero);
  if (leaves_.scales.size()) DecodeScales(From(leaves_.scales, batch, group, first), count, steps);
  if (leaves_.zeros.size()) DecodeZeros(From(leaves_.zeros, batch, group, first), count, zeros);
  const Run run = From(leaves_.codes, batch, group, first);
  if ((width_ | storage_.block) % 16) return DecodeAny(run, count, tile);

  using Row = const uint8_t*;
  const float* table = tables_;
  switch (storage_.codes) {
    case Storage::kFloat32:
      return DecodeVectors<false>(run, count, tile,
                                  [](Row row, int64_t i) { return Load<F32>(row + 4 * i); });
    case Storage::kBf16:
      return DecodeVectors<false>(run, count, tile,
                                  [](Row row, int64_t i) { return LoadBf16(row + 2 * i); });
    case Storage::kFp16:
      return DecodeVectors<false>(run, count, tile,
                                  [](Row row, int64_t i) { return LoadFp16(row + 2 * i); });
    case Storage::kInt8:
      return DecodeVectors<false>(run, count, tile,
                                  [](Row row, int64_t i) { return ToFloat(SignedBytes(row + i)); });
    case Storage::kUint4:
      return DecodeVectors<true>(run, count, tile, [](Row row, int64_t i) {
        return ToFloat(I32(Nibbles(row + (i >> 1)) & 15));
      });
    case Storage::kE4m3: {
      // LoadE4m3 reads NaN as the number after the largest, so a tile with one is read again.
      I32 largest = {};
      DecodeVectors<false>(run, count, tile, [&](Row row, int64_t i) {
        const F32 element = LoadE4m3(row + i);
        largest = Max(largest, I32(element) & kMagnitude);
        return element * 256.f;
      });
      if (Largest(F32(largest)) > 448.f / 256) DecodeAny(run, count, tile);
      return;
    }
    case Storage::kTable:
      if (storage_.bits == 4) {
        return DecodeVectors<true>(run, count, tile, [table](Row row, int64_t i) {
          return LookUpNibbles(table, Nibbles(row + (i >> 1)));
        });
      }
      if (storage_.bits < 8) return DecodeAny(run, count, tile);
      return DecodeVectors<true>(run, count, tile, [table](Row row, int64_t i) {
        return LookUp(table, I32(WidenBytes(row + i)));
      });
  }
}

Packed::Rows Packed::Read(int64_t batch, int64_t group, int64_t first, int count,
                          float* tile) const {
  if (storage_.codes == Storage::kFloat32 && width_ == padded()) {
    const Run run = From(leaves_.codes, batch, group, first);
    return {reinterpret_cast<const float*>(run.data), run.stride / 4};
  }
  Decode(batch, group, first, count, tile);
  return {tile, padded()};
}

}  // namespace sdpa
