// x @ w: picks a form, packs the activations, and shares the panels among threads.
#include "product.h"
#include "rows.h"
#include "runtime/threads.h"

namespace {

constexpr int kTaskRows = 32 * kMostRows, kTaskColumns = 128;  // their sums stay in L2
constexpr int kTaskWeights = 1 << 15;
// The relative error that rounding a row to 16 bits may be expected to give a panel's outputs.
constexpr float kFloat32Tolerance = 9e-5f, kBf16Tolerance = 0x1p-11f;

// The most steps whose products of bytes cannot overflow a QuadSum.
int64_t QuadSteps(const Product& p) { return kQuadSumLimit / (kStep * 128 * p.largest); }

Form FormOf(const Product& p) {
  const bool integers = HasIntegerWeights(p);
  if (kHasBf16Dot && p.x.item_bytes == 2 && p.x.rows() > 2 * kMostRows) {
    return Form::kBf16;
  }
  if (!integers) return Form::kFloats;
  if (!QuadSteps(p)) return Form::kPairs;
  if (p.x.item_bytes == 1) return Form::kQuads;
  return p.x.rows() <= 2 && kLanes > 4 ? Form::kSplitPairs : Form::kPairs;
}

int GroupSteps(const Product& p, Form form) {
  int64_t most = SlabSteps(form);
  if (form >= Form::kPairs && p.x.item_bytes > 1) most = kMostRoundedSteps;
  if (form >= Form::kSplitPairs) most = std::min(most, QuadSteps(p));
  int steps = 1;
  const auto divides = [&](int block) { return block >= p.steps || block % (2 * steps) == 0; };
  while (2 * steps <= most && divides(p.block_steps) && divides(p.x_block_steps)) steps *= 2;
  return steps;
}

// Whether weights go from memory straight into the sums, rather than through a slab. The sums then
// hide the wait for memory, which is worth decoding twice unless the code is slow to decode.
bool IsFused(const Product& p) {
  if (HasOffsets(p.scale_type) && !HasIntegerWeights(p)) {
    return false;  // only a slab adds them to floats
  }
  const bool slow = p.decoder == Decoder::kTiered || p.decoder == Decoder::kTable;
  return p.x.rows() <= (slow ? 1 : 2) * kFusedRows;
}

// The kernel for a tile of this many rows, and the height that it pads them to.
int Variant(int rows) { return rows > 4 ? 3 : rows > 2 ? 2 : rows - 1; }
int Height(int rows) { return rows > 4 ? kMostRows : 1 << Variant(rows); }

class Activations {
 public:
  Activations(const Product& p, Form form, Pool& pool)
      : rows_(p.x.rows()),
        tile_rows_(IsFused(p) ? kFusedRows : kMostRows),
        padded_(Ceil(rows_, tile_rows_) * tile_rows_),
        per_step_(WordsPerStep(form)),
        steps_(p.steps),
        group_steps_(p.group_steps),
        groups_(Ceil(steps_, group_steps_)),
        words_(padded_ * steps_ * per_step_),
        terms_(padded_ * groups_),
        roundings_(padded_) {
    const int workers = Workers(pool, 2 * rows_ * steps_ * kStep);
    const Scratch<float> scratch(workers * steps_ * kStep);
    const int64_t last_tile = padded_ - tile_rows_;
    ForEach(pool, workers, last_tile + Height(TileRows(last_tile)), [&](int64_t row, int worker) {
      const int64_t r = row % tile_rows_, first = row - r;
      const int64_t source = std::min(row, rows_ - 1);  // the last row fills the last tile
      PackRow(p, form, source, Height(TileRows(first)), words_ + (first * steps_ + r) * per_step_,
              terms_ + first * groups_ + r, roundings_[row], scratch + worker * steps_ * kStep);
    });
  }

  int TileRows(int64_t first) const { return std::min(tile_rows_, rows_ - first); }

  Tile At(int64_t row, int step) const {
    const int64_t height = Height(TileRows(row));
    return {words_ + (row * steps_ + step * height) * per_step_,
            terms_ + row * groups_ + step / group_steps_ * height};
  }

  const Rounding& RoundingOf(int64_t row) const { return roundings_[row]; }

 private:
  const int64_t rows_, tile_rows_, padded_, per_step_, steps_, group_steps_, groups_;
  const Scratch<uint32_t> words_;
  const Scratch<Terms> terms_;
  std::vector<Rounding> roundings_;
};

// Calls use(input, column, bf16 bits) for the side list's entries in some steps of a panel.
template <class Use>
void ForEachListed(const Product& p, int64_t panel, int first, int steps, Use use) {
  const uint32_t *positions = p.positions.as<uint32_t>(), *end = positions + p.positions.size();
  const uint32_t start = (panel * p.steps + first) * kStep * kPanel;
  for (auto* at = std::lower_bound(positions, end, start); at < end; ++at) {
    const uint32_t place = *at - start;
    if (place >= uint32_t(steps) * kStep * kPanel) break;
    use(place / kPanel, place % kPanel, p.values.as<uint16_t>()[at - positions]);
  }
}

class Multiplier {
 public:
  Multiplier(const Product& p, Form form, Pool& pool)
      : p_(p),
        form_(form),
        kernels_(HasIntegerWeights(p) ? IntegerKernels(p, form) : FloatKernels(p, form)),
        x_(p, form, pool) {}

  void FewRows(int64_t index, const Panel& panel, int64_t row) const {
    const int rows = x_.TileRows(row);
    const Tile tile = x_.At(row, 0);
    F32 total[2 * kFusedRows] = {};
    kernels_.fused[Variant(rows)](p_, panel, tile, 0, p_.steps, total);
    if (p_.positions.size())
      ForEachListed(p_, index, 0, p_.steps, [&](int k, int column, uint32_t bits) {
        const uint32_t *x = tile.words + k / kStep * Height(rows) * kStep + k % kStep,
                       w = bits << 16;
        for (int r = 0; r < rows; ++r) {
          total[2 * r + column / kLanes][column % kLanes] +=
              Load<float>(x + r * kStep) * Load<float>(&w);
        }
      });
    Finish(index, panel, row, rows, total);
  }

  // Each slab of weights is decoded once, into L1, for all of these rows.
  void ManyRows(int64_t index, const Panel* panels, int count, int64_t row, int rows,
                F32* totals) const {
    const int stride = 2 * Ceil(rows, kMostRows) * kMostRows;
    std::fill_n(totals, count * stride, F32{});
    Slab slab;
    for (int step = 0; step < p_.steps; step += slab.steps) {
      slab.steps = std::min(SlabSteps(form_), p_.steps - step);
      for (int i = 0; i < count; ++i) {
        kernels_.unpack(p_, panels[i], step, slab);
        ForEachListed(p_, index + i, step, slab.steps, [&](int k, int column, uint16_t bits) {
          const bool paired = form_ == Form::kBf16;
          const int word = (paired ? k / 2 : k) * kPanel + column;
          Store(reinterpret_cast<char*>(slab.words) + 4 * word + (paired ? k % 2 * 2 : 2), bits);
        });
        for (int r = 0; r < rows; r += kMostRows) {
          kernels_.unpacked[Variant(rows - r)](slab, x_.At(row + r, step),
                                               totals + i * stride + 2 * r);
        }
      }
    }
    for (int i = 0; i < count; ++i) Finish(index + i, panels[i], row, rows, totals + i * stride);
  }

 private:
  void Finish(int64_t index, const Panel& panel, int64_t row, int rows, F32* total) const {
    F32 scale[2];
    UNROLLED for (int c = 0; c < 2; ++c) {
      const float* own = p_.column_scale.as<float>();
      scale[c] = scaled_ ? Load<F32>(own + index * kPanel + c * kLanes) : Splat<F32>(1.f);
    }
    const auto output = [&, factor = p_.factor](int c) { return total[c] * factor * scale[c]; };
    for (int r = 0; r < rows; ++r, total += 2) {
      const Rounding& rounding = x_.RoundingOf(row + r);
      Add(rounding.of_outliers, panel, total);
      if (rounding.noise > 0 && IsTooNoisy(index, output(0), output(1), rounding.noise)) {
        const Refinement& more = rounding.Refined(p_, form_, row + r);
        kernels_.fused[0](p_, panel, {more.words.data(), more.terms.data()}, 0, p_.steps, total);
        Add(more.deeper, panel, total);
      }
      const Row out(p_.out, row + r);
      UNROLLED for (int c = 0; c < 2; ++c) out.Store(index * kPanel + c * kLanes, output(c));
    }
  }

  INLINE void Add(const std::vector<Remainder>& remainders, const Panel& panel, F32* total) const {
    for (const Remainder& rest : remainders) {
      const int last = std::min(rest.step + p_.group_steps, p_.steps);
      kernels_.fused[0](p_, panel, {rest.words, &rest.terms}, rest.step, last, total);
    }
  }

  // The activations' rounding reaches a panel's outputs as `noise` times the norm of its weights.
  // That is too much where the outputs came out small: the large inputs met zeros, or cancelled.
  INLINE bool IsTooNoisy(int64_t index, F32 low, F32 high, float noise) const {
    const float over = p_.x.type == Type::kF32 ? 1 / kFloat32Tolerance : 1 / kBf16Tolerance;
    const float least_norm = noise * p_.norms.as<float>()[index] * over;
    // One large output usually settles it, with no sum across lanes.
    const F32 larger = F32(Max(I32(low) & kMagnitude, I32(high) & kMagnitude));
    if (Any(larger > least_norm)) return false;
    low /= least_norm;
    high /= least_norm;
    return Sum(low * low + high * high) < 1;
  }

  const Product& p_;
  const Form form_;
  const Kernels kernels_;
  const Activations x_;
  const bool scaled_ = p_.column_scale.size();
};

// The weight's arrays, as the streams that a pass over its panels reads.
Streams StreamsOf(const Product& p) {
  Streams streams;
  for (int i = 0; i < (p.decoder == Decoder::kTiered ? 1 : 3); ++i) {
    const Array& plane = p.planes[i];
    for (int64_t s = 0; s < plane.shape[1] && plane.size(); ++s) {
      streams.Add(plane.row(s * plane.shape[2]), plane.shape[2] * plane.row_bytes());
    }
  }
  for (const Array* terms : {&p.scale, &p.zero}) {
    streams.Add(terms->data, terms->size() * terms->item_bytes);
  }
  return streams;
}

// The tiered code is expanded first, into a buffer for each of a worker's slots.
class Panels {
 public:
  Panels(const Product& p, int workers, int slots)
      : p_(p),
        slots_(slots),
        bytes_(p.decoder == Decoder::kTiered ? RankBytes(p) : 0),
        ranks_(workers * (slots + 1) * bytes_) {}

  Panel At(int64_t index, int worker, int slot) const {
    Panel panel = PanelAt(p_, index);
    uint8_t* own = ranks_ + worker * (slots_ + 1) * bytes_;
    if (bytes_) ExpandTiers(p_, index, panel, own + (slot + 1) * bytes_, own);
    return panel;
  }

 private:
  const Product& p_;
  const int64_t slots_, bytes_;
  const Scratch<uint8_t> ranks_;
};

void MultiplyFewRows(const Product& p, Form form, Pool& pool, int workers) {
  const int64_t rows = p.x.rows(), count = Ceil(p.out.columns(), kPanel);
  const int64_t span = Ceil(kTaskWeights, int64_t(p.steps) * kStep * kPanel);
  const Panels panels(p, workers, 1);
  const Multiplier multiplier(p, form, pool);
  const auto task = [&](int64_t index, int worker) {
    for (int64_t i = index * span; i < std::min((index + 1) * span, count); ++i) {
      const Panel panel = panels.At(i, worker, 0);
      for (int r = 0; r < rows; r += kFusedRows) multiplier.FewRows(i, panel, r);
    }
  };
  ForEach(pool, workers, Ceil(count, span), task, StreamsOf(p));
}

void MultiplyManyRows(const Product& p, Form form, Pool& pool, int workers) {
  const Multiplier multiplier(p, form, pool);
  const int64_t rows = p.x.rows(), count = Ceil(p.out.columns(), kPanel);
  const int64_t row_tasks = Ceil(rows, kTaskRows);
  const int64_t task_rows = Ceil(Ceil(rows, row_tasks), kMostRows) * kMostRows;
  // Panels share a pass over the activations only if those would not stay in cache.
  const int64_t most = rows * p.steps <= 4096 ? 1 : kTaskColumns / kPanel;
  const int64_t span = std::clamp<int64_t>(count * row_tasks / (8 * workers), 1, most);
  const int64_t column_tasks = Ceil(count, span), sums = 2 * task_rows * span;
  const Scratch<F32> totals(workers * sums);
  const Panels panels(p, workers, span);
  ForEach(pool, workers, row_tasks * column_tasks, [&](int64_t task, int worker) {
    const int64_t first = task % column_tasks * span, row = task / column_tasks * task_rows;
    if (row >= rows) return;
    const int own = std::min(span, count - first);
    Panel each[kTaskColumns / kPanel];
    for (int i = 0; i < own; ++i) each[i] = panels.At(first + i, worker, i);
    multiplier.ManyRows(first, each, own, row, std::min(task_rows, rows - row),
                        totals + worker * sums);
  });
}

}  // namespace

void kernels::matmul(const Call& call) {
  Product p{call.Arrays<Operands>(), call.Settings<Settings>(), 0};
  CheckOperands(p);
  const Form form = FormOf(p);
  p.group_steps = GroupSteps(p, form);
  const double weights = double(p.out.columns()) * p.steps * kStep;
  const int workers = Workers(call.pool, weights * (p.x.rows() + 3) / 32);
  (IsFused(p) ? MultiplyFewRows : MultiplyManyRows)(p, form, call.pool, workers);
}
