// GPTQ's inner loop, for a search of scales: it rounds one block of columns in turn on each of
// several grids, and finds each row's best. Arrays have the rows last, so a lane holds a row.
#include "rows.h"
#include "runtime/threads.h"

namespace {

constexpr int kTrials = kLanes == 16 ? 7 : 5;  // at once, since each is a chain of slow steps

struct Arrays {
  Array w, shift;            // [columns, rows]
  Array feedback, costs;     // [columns, columns], of which the lower triangle is read; [columns]
  Array step, zero, offset;  // [trials, rows]. A grid holds `(element - zero) * step - offset`.
  Array table;               // the elements in increasing order, or empty
  Array best, targets;       // [rows], and what that trial rounded, of [columns, rows]
};

// Without a table, the elements are floats. Integers count as the subnormals of a wide float.
struct Settings {
  float least, greatest, least_normal;
  float shifter;  // 1.5 * 2^(23 - mantissa bits): a sum with it has the mantissa's last place
};

struct Grid {
  F32 step, zero, offset;
};

// Gives the nearest of the elements less `zero`, which is 0 unless they are integers.
INLINE F32 Nearest(F32 x, F32 zero, const Settings& s, const Array& table) {
  if (const int64_t count = table.size()) {
    const float* const values = table.as<float>();
    F32 nearest = Splat<F32>(values[0]);
    for (int64_t i = 1; i < count; ++i)
      nearest = x + x > values[i - 1] + values[i] ? Splat<F32>(values[i]) : nearest;
    return nearest;
  }
  x = Min(Max(x, s.least - zero), s.greatest - zero);
  const F32 shifter = Max(F32(I32(x) & kInfinity), Splat<F32>(s.least_normal)) * s.shifter;
  return x + shifter - shifter;
}

// One column's figures in each of the trials at hand.
struct Column {
  F32 errors[kTrials], targets[kTrials];
};

// Rounds kLanes rows from `row` on each grid.
void Try(const Arrays& x, const Settings& s, int64_t row, const Grid (&grids)[kTrials],
         Column* columns, F32 (&losses)[kTrials]) {
  const int64_t count = x.w.rows();
  for (int64_t j = 0; j < count; ++j) {
    const float* const feedback = x.feedback.as<float>() + j * count;
    F32 sums[kTrials] = {};
    for (int64_t k = 0; k < j; ++k) {
      UNROLLED for (int t = 0; t < kTrials; ++t) sums[t] += feedback[k] * columns[k].errors[t];
    }
    const F32 w = Row(x.w, j).Load(row), shifted = w + Row(x.shift, j).Load(row);
    UNROLLED for (int t = 0; t < kTrials; ++t) {
      const Grid& grid = grids[t];
      const F32 target = shifted + sums[t];
      const F32 steps = grid.step == 0 ? F32{} : (target + grid.offset) / grid.step;
      const F32 value = Nearest(steps, grid.zero, s, x.table) * grid.step - grid.offset;
      const F32 error = w - value, miss = target - value;
      columns[j].errors[t] = (I32(error) & kMagnitude) < kInfinity ? error : F32{};
      columns[j].targets[t] = target;
      losses[t] += x.costs.as<float>()[j] * (miss * miss);
    }
  }
}

// The first trial wins a tie, and one whose loss is NaN wins only if it is the first and all are.
void Search(const Arrays& x, const Settings& s, int64_t row, Column* columns) {
  const int64_t trials = x.step.rows();
  F32 least = Splat<F32>(INFINITY);
  I32 best = {};
  for (int64_t first = 0; first < trials; first += kTrials) {
    Grid grids[kTrials];
    for (int t = 0; t < kTrials; ++t) {
      const int64_t at = std::min(first + t, trials - 1);
      grids[t] = {Row(x.step, at).Load(row), Row(x.zero, at).Load(row),
                  Row(x.offset, at).Load(row)};
    }
    F32 losses[kTrials] = {};
    Try(x, s, row, grids, columns, losses);
    I32 wins[kTrials];
    for (int t = 0; t < kTrials; ++t) {
      wins[t] = first + t < trials ? losses[t] < least : I32{};
      least = wins[t] ? losses[t] : least;
      best = wins[t] ? Splat<I32>(int32_t(first + t)) : best;
    }
    for (int64_t j = 0; j < x.w.rows(); ++j) {
      const Row to(x.targets, j);
      F32 target = first ? to.Load(row) : columns[j].targets[0];
      UNROLLED for (int t = 0; t < kTrials; ++t) target = wins[t] ? columns[j].targets[t] : target;
      to.Store(row, target);
    }
  }
  Row(x.best, 0).Store(row, F32(best));
}

}  // namespace

void kernels::rounding_trials(const Call& call) {
  const Arrays x = call.Arrays<Arrays>();
  const Settings s = call.Settings<Settings>();
  const int64_t columns = x.w.rows(), rows = x.w.columns(), trials = x.step.rows();
  const auto is_matrix = [](const Array& array, int64_t height, int64_t width) {
    return array.type == Type::kF32 && array.size() && array.HasShape(1, 1, height, width);
  };
  for (const Array& each : {x.w, x.shift, x.targets})
    Require(is_matrix(each, columns, rows), "the weights");
  Require(is_matrix(x.feedback, columns, columns) && is_matrix(x.costs, 1, columns), "the factor");
  for (const Array& each : {x.step, x.zero, x.offset})
    Require(is_matrix(each, trials, rows), "the grids");
  Require(x.table.Holds(Type::kF32, x.table.size()), "the table");
  Require(x.best.type == Type::kS32 && x.best.HasShape(1, 1, 1, rows), "the best trials");

  const int workers = Workers(call.pool, double(x.w.size()) * trials * columns / (2 * kLanes));
  const Scratch<Column> scratch(workers * columns);
  ForEach(call.pool, workers, Ceil(rows, kLanes), [&](int64_t index, int worker) {
    Search(x, s, index * kLanes, scratch + worker * columns);
  });
}
