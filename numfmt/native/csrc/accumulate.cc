// c + a @ b, summed as an accumulator sums it. Each value of a and b is a significand and an
// exponent.
#include <vector>

#include "accumulators.h"
#include "accumulators_in_floats.h"
#include "runtime/threads.h"

namespace {

using namespace accumulators;

// The shapes are [batch, M, K], [batch, K, N] and [batch, M, N].
struct Operands {
  Array a, a_exponent, b, b_exponent, c, out;
};

constexpr int64_t kTaskRows = 512;
constexpr Settings kToFloat32 = {kPlain,         1,       0, 0, 0, 0, kNearestEven, 23, -126,
                                 0x1.FFFFFEp127, INFINITY};

void Check(const Operands& o, const Settings& s) {
  const int64_t batch = o.c.shape[1], rows = o.c.shape[2], length = o.a.columns();
  const auto is = [&](const Array& array, Type type, int64_t height, int64_t width) {
    return array.type == type && array.HasShape(1, batch, height, width);
  };
  Require(is(o.a, Type::kF32, rows, length) && is(o.a_exponent, Type::kS32, rows, length), "a");
  Require(is(o.b, Type::kF32, length, o.c.columns()), "b");
  Require(is(o.b_exponent, Type::kS32, length, o.c.columns()), "b");
  Require(is(o.c, Type::kF32, rows, o.c.columns()), "c");
  Require(is(o.out, Type::kF32, rows, o.c.columns()), "the result");
  Require(s.method >= kFused && s.method <= kPlain, "the accumulator's method");
  Require(s.group > 0 && s.group <= 256 && length % s.group == 0, "the accumulator's group");
  Require(s.method != kBlockwise || s.group % kExactRun == 0, "the accumulator's group");
  Require(s.method != kPairwise || 16 % s.group == 0, "the accumulator's group");
  Require(s.promote >= 0 && s.promote % s.group == 0, "the accumulator's promotion");
  Require(s.bits >= 0 && s.bits <= 35 && s.whole_bits >= 0 && s.whole_bits <= 4, "the bits kept");
}

// Reads the first `count` lanes, or all of them. The others are zero.
template <class V, class T>
INLINE V LoadSome(const T* from, int64_t count) {
  if (count >= kLanes) return Load<V>(from);
  V some = {};
  std::memcpy(&some, from, count * sizeof(T));
  return some;
}

INLINE void StoreSome(float* to, F32 values, int64_t count) {
  if (count >= kLanes) return Store(to, values);
  std::memcpy(to, &values, count * sizeof(float));
}

// Computes values, and marks the lanes of `unusual` in which one is not ordinary.
INLINE F32 Values(F32 significand, I32 exponent, I32& unusual) {
  const I32 magnitude = I32(significand) & kMagnitude;
  const I32 is_far = (exponent < -kOrdinary) | (exponent > kOrdinary);
  unusual |= (magnitude >= kInfinity) | (is_far & (magnitude != 0));
  return significand * FloatPowerOfTwo(exponent);
}

// Writes the values of a row of `a`, and says whether all are ordinary.
bool PrepareRow(const Operands& o, int64_t row, float* values) {
  const int64_t length = o.a.columns();
  I32 unusual = {};
  for (int64_t k = 0; k < length; k += kLanes) {
    const int64_t at = row * length + k;
    const F32 significand = LoadSome<F32>(o.a.as<float>() + at, length - k);
    const I32 exponent = LoadSome<I32>(o.a_exponent.as<int32_t>() + at, length - k);
    StoreSome(values + at, Values(significand, exponent, unusual), length - k);
  }
  return Sum(unusual) == 0;
}

template <class V>
void Summarize(const V* exponents, int64_t runs, V* summaries) {
  for (int64_t run = 0; run < runs; ++run) summaries[run] = Summary(exponents + run * kExactRun);
}

// One vector of the columns of `b`, copied so that its k follow each other.
struct Panel {
  F32 *significands, *values;
  I32* exponents;

  // It says whether all the values are ordinary.
  bool Fill(const Operands& o, int64_t matrix, int64_t column) const {
    const int64_t length = o.a.columns(), columns = o.b.columns();
    I32 unusual = {};
    for (int64_t k = 0; k < length; ++k) {
      const int64_t at = (matrix * length + k) * columns + column;
      significands[k] = LoadSome<F32>(o.b.as<float>() + at, columns - column);
      exponents[k] = LoadSome<I32>(o.b_exponent.as<int32_t>() + at, columns - column);
      values[k] = Values(significands[k], exponents[k], unusual);
    }
    return Sum(unusual) == 0;
  }
};

using Summation = void (*)(const Tile&, const Settings&, Span, Doubles (&)[kRows]);

template <bool kIsOrdinary, Method kMethod>
void GroupedSums(const Tile& tile, const Settings& settings, Span span, Doubles (&out)[kRows]) {
  // The compiler keeps copies in registers, since no store can change them.
  const Tile t = tile;
  const Settings s = settings;
  const Rounder round(s, false);
  Doubles total[kRows];
  EACH_ROW total[r] = out[r];
  for (int64_t k = span.first; k < span.end; k += s.group) {
    if constexpr (kMethod == kFused || kMethod == kBlockwise) {
      FusedStep<kIsOrdinary, kMethod>(t, s, round, {k, k + s.group}, total);
    } else {
      TwoStageStep<kIsOrdinary, kMethod == kInterleaved>(t, s, round, {k, k + s.group}, total);
    }
  }
  EACH_ROW out[r] = total[r];
}

// A `kGroup` other than zero is the group, for the compiler to know.
template <Method kMethod, int kGroup = 0>
void FloatSums(const Tile& tile, const Settings& settings, Span span, Doubles (&out)[kRows]) {
  const Tile t = tile;
  Settings s = settings;
  if (kGroup) s.group = kGroup;
  F32 total[kRows];
  EACH_ROW total[r] = ToFloats(out[r]);
  for (int64_t k = span.first; k < span.end; k += s.group) {
    if constexpr (kMethod == kFused || kMethod == kBlockwise) {
      FusedStep<kMethod>(t, s, {k, k + s.group}, total);
    } else {
      TwoStageStep<kMethod == kInterleaved>(t, {k, k + s.group}, total);
    }
  }
  EACH_ROW out[r] = ToDoubles(total[r]);
}

template <Method kMethod>
void OrdinarySums(const Tile& t, const Settings& s, Span span, Doubles (&total)[kRows]) {
  if (!SumsInFloats(s) || !IsOrdinaryTotal(total))
    return GroupedSums<true, kMethod>(t, s, span, total);
  if constexpr (kMethod == kFused || kMethod == kTwoStage) {
    if (s.group == 4) return FloatSums<kMethod, 4>(t, s, span, total);
    if (s.group == 8) return FloatSums<kMethod, 8>(t, s, span, total);
  }
  FloatSums<kMethod>(t, s, span, total);
}

// They are in the order of `Method`. A plain sum always reads significands.
constexpr Summation kOfOrdinaryValues[] = {OrdinarySums<kFused>, OrdinarySums<kBlockwise>,
                                           OrdinarySums<kTwoStage>, OrdinarySums<kInterleaved>,
                                           PairwiseSums<true>};
constexpr Summation kOfSignificands[] = {
    GroupedSums<false, kFused>,    GroupedSums<false, kBlockwise>,
    GroupedSums<false, kTwoStage>, GroupedSums<false, kInterleaved>,
    PairwiseSums<false>,           PlainSums};

void AddProducts(Summation add, const Tile& t, const Settings& s, int64_t length,
                 Doubles (&total)[kRows]) {
  if (!s.promote) return add(t, s, {0, length}, total);
  // A sum of two float32 values rounds the same whether or not it is first rounded to a double.
  const Rounder to_float32(kToFloat32, false);
  for (int64_t k = 0; k < length; k += s.promote) {
    Doubles partial[kRows] = {};
    add(t, s, {k, std::min(k + s.promote, length)}, partial);
    EACH_ROW total[r] = to_float32(total[r] + partial[r]);
  }
}

}  // namespace

void kernels::accumulate(const Call& call) {
  const auto o = call.Arrays<Operands>();
  const auto s = call.Settings<Settings>();
  Check(o, s);
  const int64_t batch = o.c.shape[1], rows = o.c.shape[2], columns = o.c.columns();
  const int64_t length = o.a.columns();
  const int64_t panels = Ceil(columns, kLanes), bands = Ceil(rows, kTaskRows);
  const int workers = Workers(call.pool, 2.0 * batch * rows * panels * length);
  const int64_t runs = s.method == kBlockwise ? length / kExactRun : 0;

  const Scratch<float> a_values(o.a.size());
  const Scratch<int32_t> a_runs(batch * rows * runs);
  std::vector<char> is_ordinary_row(batch * rows);
  ForEach(call.pool, workers, batch * bands, [&](int64_t task, int) {
    const int64_t matrix = task / bands, first = matrix * rows + task % bands * kTaskRows;
    for (int64_t row = first; row < std::min(first + kTaskRows, (matrix + 1) * rows); ++row) {
      is_ordinary_row[row] = PrepareRow(o, row, a_values);
      Summarize(o.a_exponent.as<int32_t>() + row * length, runs, a_runs + row * runs);
    }
  });

  const Scratch<F32> b_floats(2 * workers * length);
  const Scratch<I32> b_exponents(workers * length), b_runs(workers * runs);
  ForEach(call.pool, workers, batch * bands * panels, [&](int64_t task, int worker) {
    const int64_t matrix = task / panels / bands, column = task % panels * kLanes;
    const int64_t first = matrix * rows + task / panels % bands * kTaskRows;
    const int64_t end = std::min(first + kTaskRows, (matrix + 1) * rows);
    F32* floats = b_floats + 2 * worker * length;
    const Panel panel{floats, floats + length, b_exponents + worker * length};
    const bool is_ordinary_panel = panel.Fill(o, matrix, column) && s.method != kPlain;
    Summarize(panel.exponents, runs, b_runs + worker * runs);

    for (int64_t top_row = first; top_row < end; top_row += kRows) {
      // A short tile repeats its last row.
      int64_t row[kRows];
      bool is_ordinary = is_ordinary_panel;
      EACH_ROW {
        row[r] = std::min(top_row + r, end - 1);
        is_ordinary &= is_ordinary_row[row[r]];
      }
      Tile tile;
      tile.b = is_ordinary ? panel.values : panel.significands;
      tile.b_exponent = panel.exponents;
      tile.b_runs = b_runs + worker * runs;
      Doubles total[kRows];
      for (int r = 0; r < kRows; ++r) {
        tile.a[r] = (is_ordinary ? a_values : o.a.as<float>()) + row[r] * length;
        tile.a_exponent[r] = o.a_exponent.as<int32_t>() + row[r] * length;
        tile.a_runs[r] = a_runs + row[r] * runs;
        const float* start = o.c.as<float>() + row[r] * columns + column;
        total[r] = ToDoubles(LoadSome<F32>(start, columns - column));
      }
      const Summation add = (is_ordinary ? kOfOrdinaryValues : kOfSignificands)[s.method];
      AddProducts(add, tile, s, length, total);
      for (int r = 0; r < kRows; ++r) {
        float* to = o.out.as<float>() + row[r] * columns + column;
        StoreSome(to, ToFloats(total[r]), columns - column);
      }
    }
  });
}
