// The one body of every product: a tile of rows times a panel, for any form and decoder.
#pragma once

#include <type_traits>

#include "blocks.h"
#include "decoders.h"

template <Form>
struct Arithmetic;

template <>
struct Arithmetic<Form::kFloats> {
  typedef F32 Sum;
  static constexpr int kChains = kLanes == 16 ? 8 : 4;
  static INLINE Sum Dot(Sum sum, U32 w, U32 x) { return sum + F32(w) * F32(x); }
  static INLINE F32 Whole(Sum sum) { return sum; }
};

#if defined(NUMFMT_AVX512) && defined(__AVX512BF16__)
template <>
struct Arithmetic<Form::kBf16> : Arithmetic<Form::kFloats> {
  static INLINE Sum Dot(Sum sum, U32 w, U32 x) { return DotBf16(sum, w, x); }
};
#endif

template <>
struct Arithmetic<Form::kPairs> {
  typedef I32 Sum;
  static constexpr int kChains = kDotChains;
  static INLINE Sum Dot(Sum sum, U32 w, U32 x) { return DotPairs(sum, I16(w), I16(x)); }
  static INLINE I32 Whole(Sum sum) { return sum; }
};

template <>
struct Arithmetic<Form::kQuads> {
  typedef QuadSum Sum;
  static constexpr int kChains = std::min(kDotChains, 2);
  static INLINE Sum Dot(Sum sum, U32 w, U32 x) { return DotQuads(sum, U8(w), U8(x)); }
  static INLINE I32 Whole(Sum sum) { return Total(sum); }
};

template <>
struct Arithmetic<Form::kSplitPairs> : Arithmetic<Form::kQuads> {
  static INLINE I32 Joined(Sum high, Sum low) { return I32(U32(Total(high)) << 8) + Total(low); }
};

constexpr bool IsInteger(Form form) { return form >= Form::kPairs; }

template <Form form, class Weights>
INLINE U32 Word(const Weights& w, int64_t step, int word, int c) {
  if constexpr (form == Form::kQuads || form == Form::kSplitPairs) {
    return U32(w.Quads(step, word, c));
  } else if constexpr (form == Form::kPairs) {
    return U32(w.Pairs(step, word, c));
  } else {
    return U32(w.Floats(step, word, c));
  }
}

// The sums of one group, for a tile's rows and a panel's two vectors. Each has several chains,
// which hide an instruction's latency. In split pairs, each byte has a chain.
template <Form form, int Rows, int kWantedChains>
struct GroupSums {
  using A = Arithmetic<form>;
  static constexpr int kWords = WordsPerStep(form), kBytes = form == Form::kSplitPairs ? 2 : 1;
  static constexpr int kChains = kBytes == 2 ? 2 : std::clamp(kWantedChains / Rows, 1, 4);
  typename A::Sum sums[kChains][Rows][2] = {};

  template <class Words>
  INLINE void AddStep(Words word, int64_t step, const uint32_t* x) {
    UNROLLED for (int i = 0; i < kWords / kBytes; ++i) {
      const U32 w[2] = {Pinned(word(step, i, 0)), Pinned(word(step, i, 1))};
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int byte = 0; byte < kBytes; ++byte) {
          auto& sum = sums[(i * kBytes + byte) % kChains][r];
          const U32 input = Pinned(Splat<U32>(x[r * kWords + byte * kWords / 2 + i]));
          UNROLLED for (int c = 0; c < 2; ++c) {
            sum[c] = A::Dot(sum[c], w[c], input);
            if constexpr (Rows * kBytes > 2 || !IsInteger(form)) sum[c] = Pinned(sum[c]);
          }
        }
      }
    }
  }

  INLINE auto Of(int r, int c) const {
    if constexpr (kBytes == 2) {
      return A::Joined(sums[0][r][c], sums[1][r][c]);
    } else {
      auto sum = sums[0][r][c];
      UNROLLED for (int i = 1; i < kChains; ++i) sum += sums[i][r][c];
      return A::Whole(sum);
    }
  }
};

// Adds the steps before `last` to `total`. `word(step, index, c)` gives weights, and `blocks` their
// scales. kOneStep says that each group is one step, as NVFP4's are. That spares AVX2, which adds
// apart from its multiplications, an addition for each sum.
template <Form form, int Rows, int kChains, bool kZeroPoints, bool kOneStep, class Words,
          class Scales>
INLINE void Accumulate(Words word, Scales blocks, Tile x, int64_t step, int64_t last,
                       int group_steps, F32* result) {
  // The totals of a few rows stay in registers. Those of more would not fit beside the sums.
  constexpr bool kInRegisters = Rows <= kLanes / 8;
  F32 own[2 * Rows], *total = kInRegisters ? own : result;
  if constexpr (kInRegisters) {
    UNROLLED for (int i = 0; i < 2 * Rows; ++i) own[i] = result[i];
  }
  while (step < last) {
    GroupSums<form, Rows, kOneStep ? 1 : kChains> sums;
    const int64_t end = std::min(step + group_steps, last);
    do {
      sums.AddStep(word, step, x.words);
      x.words += Rows * WordsPerStep(form);
      asm("" : "+r"(step), "+r"(x.words));  // or the compiler works both out again for each group
    } while (++step < end && !kOneStep);
    blocks.Next();
    if constexpr (!kInRegisters) asm("" : "+r"(total));
    const F32 scale[2] = {blocks.scale[0], blocks.scale[1]};
    UNROLLED for (int r = 0; r < Rows; ++r) {
      if constexpr (IsInteger(form)) {
        const Terms terms = x.terms[r];
        UNROLLED for (int c = 0; c < 2; ++c) {
          I32 sum = sums.Of(r, c);
          if constexpr (kZeroPoints) {
            sum = DotPairs(sum, blocks.minus_zero[c], I16(Splat<U32>(terms.sum)));
          }
          if (blocks.has_offsets) {  // The scale comes last: two infinite terms could give NaN.
            const F32 added = terms.total * blocks.offset[c];
            total[2 * r + c] += (ToFloat(sum) * scale[c] + added) * terms.scale;
          } else {
            total[2 * r + c] += ToFloat(sum) * terms.scale * scale[c];
          }
        }
      } else {
        UNROLLED for (int c = 0; c < 2; ++c) total[2 * r + c] += sums.Of(r, c) * scale[c];
      }
    }
    if constexpr (IsInteger(form)) x.terms += Rows;
  }
  if constexpr (kInRegisters) {
    UNROLLED for (int i = 0; i < 2 * Rows; ++i) result[i] = own[i];
  }
}

template <Form form, int Rows, class Weights, class Scales = PlainBlocks, bool kOneStep = false>
void Fused(const Product& p, const Panel& panel, Tile x, int first, int last, F32* total) {
  if constexpr (!kOneStep && kLanes == 8 && std::is_same_v<Weights, ByteTable>) {
    if (p.group_steps == 1)
      return Fused<form, Rows, Weights, Scales, true>(p, panel, x, first, last, total);
  }
  Weights w(p, panel);
  U16 room[32];
  w.Start(first, room);
  const auto word = [&](int64_t step, int i, int c) __attribute__((always_inline)) {
    if (i + c == 0) w.Begin(step);
    return Word<form>(w, step, i, c);
  };
  constexpr int kChains = std::min(Arithmetic<form>::kChains, kLanes == 16 ? 8 : 2);  // registers
  Accumulate<form, Rows, kChains, IsInteger(form), kOneStep>(word, Scales(p, panel, first), x,
                                                             first, last, p.group_steps, total);
}

struct SlabBlocks {
  const Slab& slab;
  int group = 0;
  const F32* scale = nullptr;
  const I16* minus_zero = nullptr;
  const F32* offset = nullptr;
  const bool has_offsets = slab.has_offsets;

  INLINE void Next() {
    scale = slab.scale[group];
    minus_zero = slab.minus_zero[group];
    offset = slab.offset[group];
    ++group;
  }
};

template <Form form, int Rows, bool kOneStep = false>
void Unpacked(const Slab& slab, Tile x, F32* total) {
  if constexpr (!kOneStep && kLanes == 8 && IsInteger(form) && Rows == kMostRows) {
    if (slab.group_steps == 1) return Unpacked<form, Rows, true>(slab, x, total);
  }
  const auto word = [&](int64_t step, int i, int c) __attribute__((always_inline)) {
    return (slab.words + step * 2 * WordsPerStep(form))[2 * i + c];
  };
  Accumulate<form, Rows, Arithmetic<form>::kChains, form == Form::kQuads, kOneStep>(
      word, SlabBlocks{slab}, x, 0, slab.steps, slab.group_steps, total);
}

INLINE U32 Bf16Pair(F32 low, F32 high) { return U32(ToBf16(low)) | U32(ToBf16(high)) << 16; }

// Takes zero points off pairs, and multiplies floats by their scales.
template <Form form, Form source, class Weights>
void Unpack(const Product& p, const Panel& panel, int first, Slab& slab) {
  constexpr int kWords = WordsPerStep(form);
  Weights w(p, panel);
  U16 room[32];
  w.Start(first, room);
  constexpr bool fold = !IsInteger(form);
  const int64_t last = first + slab.steps, group_steps = p.group_steps;
  Blocks blocks(p, panel, first);
  U32* __restrict out = slab.words;
  slab.group_steps = fold ? slab.steps : group_steps;
  slab.has_offsets = blocks.has_offsets;
  for (int64_t step = first, group = 0; step < last; ++group) {
    blocks.Next();
    F32 scale[2];
    I16 zero[2];
    UNROLLED for (int c = 0; c < 2; ++c) {
      scale[c] = fold ? blocks.scale[c] : Splat<F32>(1.f);
      zero[c] = I16(blocks.zero[c] * 0x10001);
      slab.scale[group][c] = fold ? Splat<F32>(1.f) : blocks.scale[c];
      slab.minus_zero[group][c] = blocks.minus_zero[c];
      if (blocks.has_offsets) slab.offset[group][c] = blocks.offset[c];
    }
    const auto word = [&](int i, int c) __attribute__((always_inline)) {
      const U32 bits = Word<source>(w, step, i, c);
      if constexpr (source == Form::kFloats) return U32(F32(bits) * scale[c] + blocks.offset[c]);
      return source == Form::kPairs ? U32(I16(bits) - zero[c]) : bits;
    };
    for (const int64_t end = std::min(step + group_steps, last); step < end; ++step) {
      w.Begin(step);
      UNROLLED for (int i = 0; i < kWords; ++i) {
        U32 words[2];
        UNROLLED for (int c = 0; c < 2; ++c) {
          if constexpr (form == source) {
            words[c] = word(i, c);
          } else if constexpr (source == Form::kFloats) {
            words[c] = Bf16Pair(F32(word(2 * i, c)), F32(word(2 * i + 1, c)));
          } else {
            const F32 low = ToFloat(I32(word(i, c) << 16) >> 16),
                      high = ToFloat(I32(word(i, c)) >> 16);
            words[c] =
                Bf16Pair(low * scale[c] + blocks.offset[c], high * scale[c] + blocks.offset[c]);
          }
        }
        *out++ = words[0], *out++ = words[1];
      }
    }
  }
}

// Split pairs serve one or two rows, and so have no taller tiles and no slab.
template <Form form, class Weights, class Scales = PlainBlocks>
Kernels KernelsOfForm() {
  Kernels kernels{{Fused<form, 1, Weights, Scales>, Fused<form, 2, Weights, Scales>}, nullptr, {}};
  if constexpr (form != Form::kSplitPairs) {
    kernels.fused[2] = Fused<form, 4, Weights, Scales>;
    kernels.fused[3] = Fused<form, kFusedRows, Weights, Scales>;
    kernels.unpack = Unpack<form, form, Weights>;
    kernels.unpacked = {Unpacked<form, 1>, Unpacked<form, 2>, Unpacked<form, 4>,
                        Unpacked<form, kMostRows>};
  }
  return kernels;
}

// `source` is the form that the decoder gives. bf16 is made from it, and only for many rows.
template <Form source, class Weights, class Scales = PlainBlocks>
Kernels KernelsFor(Form form) {
  if constexpr (kHasBf16Dot && source <= Form::kPairs) {
    constexpr Form kTo = Form::kBf16;
    if (form == kTo) {
      return {{},
              Unpack<kTo, source, Weights>,
              {Unpacked<kTo, 1>, Unpacked<kTo, 2>, Unpacked<kTo, 4>, Unpacked<kTo, kMostRows>}};
    }
  }
  return KernelsOfForm<source, Weights, Scales>();
}
