// For each column of an integer weight: its sum of squares, its sum, and how many are not zero.
// The operands are a product's. Its one row of x is zero where the weight is padded.
#include "product.h"
#include "rows.h"
#include "runtime/threads.h"

namespace {

struct Sums {
  F32 squares, values, nonzero;
};

// All ones in each half of a word whose input is real.
std::vector<uint32_t> PairMasks(const Product& p) {
  std::vector<uint32_t> masks(p.steps * kStep / 2);
  for (int64_t k = 0; k < p.x.columns(); ++k) {
    if (p.x.as<float>()[k] != 0) masks[k / 2] |= 0xFFFFu << k % 2 * 16;
  }
  return masks;
}

// `words` are those of one step for one vector of columns.
INLINE void AddStep(const U32* words, const uint32_t* masks, F32 scale, Sums& sums) {
  I32 squares = {}, values = {}, nonzero = {};
  UNROLLED for (int i = 0; i < kStep / 2; ++i) {
    const I16 w = I16(words[2 * i] & masks[i]), is_set = w != 0;
    squares = DotPairs(squares, w, w);
    values = DotPairs(values, w, Splat<I16>(int16_t(1)));
    nonzero = DotPairs(nonzero, is_set, is_set);
  }
  sums.squares += ToFloat(squares) * scale * scale;
  sums.values += ToFloat(values) * scale;
  sums.nonzero += ToFloat(nonzero);
}

// With an offset, the weights are no multiples of their scale, so each is decoded.
INLINE void AddStep(const U32* words, const uint32_t* masks, F32 scale, F32 offset, Sums& sums) {
  Sums step = {};
  UNROLLED for (int k = 0; k < kStep; ++k) {
    if (!(masks[k / 2] >> k % 2 * 16 & 1)) continue;
    const F32 w = ToFloat(I32(words[k / 2 * 2] << (k % 2 ? 0 : 16)) >> 16) * scale + offset;
    step.squares += w * w;
    step.values += w;
    step.nonzero -= ToFloat(w != 0);
  }
  sums.squares += step.squares;
  sums.values += step.values;
  sums.nonzero += step.nonzero;
}

}  // namespace

void kernels::column_sums(const Call& call) {
  const Product p{call.Arrays<Operands>(), call.Settings<Settings>(), 1};
  Require(p.out.type == Type::kF32 && p.out.size() && p.out.rows() == 3, "the columns' sums");
  CheckWeight(p);
  Require(HasIntegerWeights(p), "the weight's decoder");
  Require(p.x.type == Type::kF32 && p.x.rows() == 1 && p.x.columns() <= int64_t(p.steps) * kStep,
          "the weight's padding");
  const std::vector<uint32_t> masks = PairMasks(p);
  const Kernels kernels = IntegerKernels(p, Form::kPairs);
  const int64_t panels = Ceil(p.out.columns(), kPanel);
  const int workers = Workers(call.pool, double(panels) * p.steps * kStep * kPanel / 8);
  ForEach(call.pool, workers, panels, [&](int64_t index, int) {
    const Panel panel = PanelAt(p, index);
    F32 factor[2] = {Splat<F32>(p.factor), Splat<F32>(p.factor)};
    for (int c = 0; c < 2 && p.column_scale.size(); ++c) {
      factor[c] *= Load<F32>(p.column_scale.as<float>() + index * kPanel + c * kLanes);
    }
    Sums sums[2] = {};
    Slab slab;
    for (int first = 0; first < p.steps; first += slab.steps) {
      slab.steps = std::min(SlabSteps(Form::kPairs), p.steps - first);
      kernels.unpack(p, panel, first, slab);
      for (int step = 0; step < slab.steps; ++step) {
        const uint32_t* own = masks.data() + (first + step) * kStep / 2;
        UNROLLED for (int c = 0; c < 2; ++c) {
          const U32* words = slab.words + step * kStep + c;
          const F32 scale = slab.scale[step][c] * factor[c];
          HasOffsets(p.scale_type)
              ? AddStep(words, own, scale, slab.offset[step][c] * factor[c], sums[c])
              : AddStep(words, own, scale, sums[c]);
        }
      }
    }
    for (int c = 0; c < 2; ++c) {
      const int64_t column = index * kPanel + c * kLanes;
      Row(p.out, 0).Store(column, sums[c].squares);
      Row(p.out, 1).Store(column, sums[c].values);
      Row(p.out, 2).Store(column, sums[c].nonzero);
    }
  });
}
