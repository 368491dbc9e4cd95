// The product of two quantized matrices, [M, K] by [N, K], summed over K into float32.
//
// It is blocked as in Goto and van de Geijn (2008). A task owns a rectangle of the result, and
// packs its own operands for one span of K at a time. A few hundred columns of the right operand
// stay in the L2 cache while the left one passes through the L1 cache. Each result is summed in the
// same order whatever the rectangles are, so the number of threads does not change it.
#include <numeric>

#include "runtime/threads.h"
#include "scaled_panels.h"

namespace {

constexpr int kTileRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 4;
constexpr int kTileColumns = 2 * kLanes;
constexpr int kCachedColumns = 256;  // of the right operand, in the L2 cache
constexpr int kMostTaskRows = 1056;  // of the left one, in the L3 cache
constexpr int kLineFloats = 16;
constexpr bool kHasIntegerDots = kLanes > 4;  // the portable ones are slower than floats
constexpr bool kHasWideQuadSums = kQuadSumLimit == INT32_MAX;

struct Arrays {
  Array a_codes, a_block_scale, a_row_scale, b_codes, b_block_scale, b_row_scale, out;
};

struct Settings {
  Element a_element, b_element;
  int32_t depth, a_block, b_block;
  int32_t folds_into_bf16;  // whether each element times its block's scale is exact in bf16
};

struct Problem {
  ScaledOperand a, b;
  Array out;
};

typedef Panel<kTileRows> LeftPanel;

struct RightPanel : Panel<kTileColumns> {
  QuadSum starts[kMostRuns][2];  // of each run's sums, to cancel the left operand's offset
};

struct Rectangle {
  int64_t first_row, end_row, first_column, end_column;
};

// Rows of floats, `stride` apart.
struct Place {
  float* data;
  int64_t stride;
};

alignas(64) float zeros[kTileColumns];  // Each row of a tile starts from these in the first span.

// Writes `addend` plus the product of two panels to `out`. It is a function of its own so that its
// sums get the registers. They are not `Pinned`, which would make GCC spill them.
template <class Dot>
__attribute__((noinline)) void MultiplyTile(const LeftPanel& left, const RightPanel& right,
                                            int words, int run_words, Place addend, Place out) {
  typedef typename Dot::Sum Sum;
  alignas(64) float partial[kTileRows * kTileColumns];
  const uint32_t *a = left.words, *b = right.words;
  for (int run = 0; words > 0; ++run, words -= run_words) {
    Sum sums[kTileRows][2];
    UNROLLED for (int r = 0; r < kTileRows; ++r) {
      UNROLLED for (int c = 0; c < 2; ++c) {
        sums[r][c] = std::is_same_v<Dot, QuadDot> ? Sum(right.starts[run][c]) : Sum{};
      }
    }
    const uint32_t* const end = b + std::min(words, run_words) * kTileColumns;
    do {
      const U32 columns[2] = {Pinned(Load<U32>(b)), Pinned(Load<U32>(b + kLanes))};
      UNROLLED for (int r = 0; r < kTileRows; ++r) {
        const U32 row = Splat<U32>(a[r]);
        UNROLLED for (int c = 0; c < 2; ++c) sums[r][c] = Dot::Add(sums[r][c], row, columns[c]);
      }
      a += kTileRows;
      b += kTileColumns;
    } while (b != end);

    const Place target = words <= run_words ? out : Place{partial, kTileColumns};
    const float* const scales = right.scales + run * kTileColumns;
    const F32 column_scales[2] = {Load<F32>(scales), Load<F32>(scales + kLanes)};
    const float* from = addend.data;
    float* to = target.data;
    UNROLLED for (int r = 0; r < kTileRows; ++r) {
      const float row_scale = left.scales[run * kTileRows + r];
      UNROLLED for (int c = 0; c < 2; ++c) {
        const F32 scale = column_scales[c] * row_scale;
        Store(to + c * kLanes, Load<F32>(from + c * kLanes) + Dot::Value(sums[r][c]) * scale);
      }
      from += addend.stride;
      to += target.stride;
    }
    addend = target;
  }
}

// Sets the sums from which each run starts to minus the offset times the sum of each column.
void CancelOffset(RightPanel& panel, int words, int run_words, uint8_t offset) {
  for (int first = 0, run = 0; first < words; first += run_words, ++run) {
    QuadSum sums[2] = {};
    for (int word = first; word < std::min(words, first + run_words); ++word) {
      UNROLLED for (int c = 0; c < 2; ++c) {
        const U8 column = Load<U8>(panel.words + word * kTileColumns + c * kLanes);
        sums[c] = DotQuads(sums[c], Splat<U8>(offset), column);
      }
    }
    UNROLLED for (int c = 0; c < 2; ++c) panel.starts[run][c] = -sums[c];
  }
}

void Copy(Place from, Place to, int rows, int columns) {
  for (int r = 0; r < rows; ++r)
    std::memcpy(to.data + r * to.stride, from.data + r * from.stride, columns * sizeof(float));
}

// Computes one rectangle of the result, in a worker's own panels.
template <class Dot>
class Task {
 public:
  Task(const Problem& p, const Schedule& schedule, LeftPanel* left, RightPanel* right)
      : p_(p), schedule_(schedule), left_(left), right_(right) {}

  void Run(Rectangle area) {
    constexpr int kSpan = kPanelWords * Dot::kValues;
    for (int64_t first = 0; first < p_.a.depth; first += kSpan) {
      span_ = {first, int(std::min<int64_t>(kSpan, p_.a.depth - first))};
      for (int64_t column = area.first_column; column < area.end_column; column += kCachedColumns) {
        const int64_t end_column = std::min(area.end_column, column + kCachedColumns);
        PackRight(column, end_column);
        Sweep({area.first_row, area.end_row, column, end_column}, column == area.first_column);
      }
    }
  }

 private:
  int words() const { return Ceil(span_.length, 4) * 4 / Dot::kValues; }
  int run_words() const { return schedule_.run / Dot::kValues; }

  void PackRight(int64_t first_column, int64_t end_column) {
    RightPanel* panel = right_;
    for (int64_t column = first_column; column < end_column; column += kTileColumns, ++panel) {
      for (int lane = 0; lane < kTileColumns; lane += kLanes) {
        const Packer<Dot> packer(p_.b, schedule_, column + lane, span_);
        packer.PackWords(panel->words + lane, kTileColumns, 0);
        packer.PackScales(panel->scales + lane, kTileColumns);
      }
      if (std::is_same_v<Dot, QuadDot>)
        CancelOffset(*panel, words(), run_words(), schedule_.offset);
    }
  }

  // Multiplies each left panel by all the right ones. The first sweep of a span packs the left.
  void Sweep(Rectangle area, bool packs) {
    LeftPanel* left = left_;
    for (int64_t row = area.first_row; row < area.end_row; row += kTileRows, ++left) {
      if (packs) {
        const Packer<Dot> packer(p_.a, schedule_, row, span_);
        packer.PackWords(left->words, kTileRows, schedule_.offset);
        packer.PackScales(left->scales, kTileRows);
      }
      const RightPanel* right = right_;
      for (int64_t column = area.first_column; column < area.end_column; column += kTileColumns) {
        const int rows = std::min<int64_t>(kTileRows, area.end_row - row);
        const int columns = std::min<int64_t>(kTileColumns, area.end_column - column);
        const int64_t stride = p_.out.columns();
        Accumulate(*left, *right++, {p_.out.as<float>() + row * stride + column, stride}, rows,
                   columns);
      }
    }
  }

  // A tile that overhangs the result goes through a copy.
  void Accumulate(const LeftPanel& left, const RightPanel& right, Place out, int rows,
                  int columns) {
    const bool is_full = rows == kTileRows && columns == kTileColumns;
    const Place tile = is_full ? out : Place{edge_, kTileColumns};
    if (!is_full && span_.first) Copy(out, tile, rows, columns);
    for (int r = 0; r < rows; ++r) {  // the next tile to the right
      for (int c = kTileColumns; c < 2 * kTileColumns; c += kLineFloats)
        Prefetch(out.data, (r * out.stride + c) * sizeof(float));
    }
    MultiplyTile<Dot>(left, right, words(), run_words(), span_.first ? tile : Place{zeros, 0},
                      tile);
    if (!is_full) Copy(tile, out, rows, columns);
  }

  const Problem& p_;
  const Schedule schedule_;
  LeftPanel* const left_;
  RightPanel* const right_;
  Span span_{};
  alignas(64) float edge_[kTileRows * kTileColumns] = {};
};

// The rectangles into which the result is cut, in whole tiles.
class Grid {
 public:
  // Each task packs its own operands, so tasks are few and nearly square. Every worker has the same
  // number of them, and at least two, so that it can take over from one that is held up.
  Grid(int64_t rows, int64_t columns, int workers) : rows_(rows), columns_(columns) {
    const int64_t least_down = Ceil(rows, kMostTaskRows);
    const int64_t tasks =
        workers * std::max<int64_t>(std::min(workers, 2), Ceil(least_down, workers));
    const auto packed = [&](int64_t down) { return rows / down + columns * down / tasks; };
    int64_t best = tasks;
    for (int64_t down = least_down; down < tasks; ++down) {
      if (tasks % down == 0 && packed(down) < packed(best)) best = down;
    }
    down_ = std::min(best, Ceil(rows, kTileRows));
    across_ = std::min(tasks / best, Ceil(columns, kTileColumns));
  }

  int64_t size() const { return down_ * across_; }
  int64_t most_tiles_down() const { return Ceil(Ceil(rows_, kTileRows), down_); }

  Rectangle operator[](int64_t index) const {
    const int64_t i = index % down_, j = index / down_;
    return {Boundary(rows_, kTileRows, i, down_), Boundary(rows_, kTileRows, i + 1, down_),
            Boundary(columns_, kTileColumns, j, across_),
            Boundary(columns_, kTileColumns, j + 1, across_)};
  }

 private:
  static int64_t Boundary(int64_t length, int tile, int64_t part, int64_t parts) {
    return std::min(length, Ceil(length, tile) * part / parts * tile);
  }

  const int64_t rows_, columns_;
  int64_t down_, across_;
};

// A `longest_run` that is shorter than a panel must be a power of two.
template <class Dot>
Schedule ScheduleOf(const Problem& p, Folded folded, int longest_run) {
  const int longest = std::min(kPanelWords * Dot::kValues, longest_run);
  int step = longest;
  for (const ScaledOperand* each : {&p.a, &p.b}) {
    if (each->has_blocks()) step = std::gcd<int64_t>(step, each->block);
  }
  const int run = folded == Folded::kNone ? step : longest;
  return {folded, step, run, std::is_same_v<Dot, QuadDot> ? p.a.element.largest : 0};
}

template <class Dot>
void Multiply(Pool& pool, const Problem& p, Folded folded, int longest_run = INT32_MAX) {
  const Schedule schedule = ScheduleOf<Dot>(p, folded, longest_run);
  const double cycles = double(p.out.size()) * p.a.depth / (2 * kLanes * Dot::kValues);
  const int workers = Workers(pool, cycles);
  const Grid grid(p.a.rows(), p.b.rows(), workers);
  const int64_t left_panels = grid.most_tiles_down(), right_panels = kCachedColumns / kTileColumns;
  const Scratch<LeftPanel> left(workers * left_panels);
  const Scratch<RightPanel> right(workers * right_panels);
  ForEach(pool, workers, grid.size(), [&](int64_t index, int worker) {
    Task<Dot> task(p, schedule, left + worker * left_panels, right + worker * right_panels);
    task.Run(grid[index]);
  });
}

// Bounds on the magnitudes of some scales, other than those that are read as zero.
struct Range {
  double least, most;

  Range operator*(Range other) const { return {least * other.least, most * other.most}; }
  bool is_normal() const { return least >= 0x1p-126 && most < 0x1p127; }  // and not NaN
};

Range RangeOf(const Array& scales) {
  constexpr int32_t kLeastNormal = 1 << 23;
  I32 least = Splat<I32>(kInfinity), most = {};
  const auto include = [&](I32 bits) {
    const I32 magnitude = bits & kMagnitude;
    least = Min(least, magnitude < kLeastNormal ? least : magnitude);
    most = Max(most, magnitude);
  };
  const int32_t* const bits = scales.as<int32_t>();
  const int64_t count = scales.size();
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) include(Load<I32>(bits + at));
  for (; at < count; ++at) include(Splat<I32>(bits[at]));
  const int32_t bounds[2] = {-Largest(-least), Largest(most)};
  return {Load<float>(&bounds[0]), Load<float>(&bounds[1])};
}

// Whether the scales that are not folded can be multiplied with each other within float32.
bool CanWait(const Problem& p, Folded folded) {
  const auto range = [&](const ScaledOperand& operand) {
    const Range rows = RangeOf(operand.row_scale);
    if (folded == Folded::kBlocks) return rows;
    return rows * RangeOf(operand.block_scale) * Range{operand.element.unit, operand.element.unit};
  };
  const Range a = range(p.a), b = range(p.b);
  return a.is_normal() && b.is_normal() && (a * b).is_normal();
}

// The longest run of bytes whose sum cannot overflow, as a power of two.
int LongestQuadRun(const Problem& p) {
  const int64_t products = kQuadSumLimit / (p.a.element.largest * p.b.element.largest);
  return 1 << (63 - __builtin_clzll(products));
}

// Takes the fastest dot that is exact for these operands.
void MultiplyWithBestDot(Pool& pool, const Problem& p, bool folds_into_bf16) {
  const bool are_whole = p.a.element.is_whole() && p.b.element.is_whole();
  if constexpr (kHasIntegerDots) {
    if (are_whole && CanWait(p, Folded::kNone)) {
      if constexpr (!kHasWideQuadSums) {
        if (LongestQuadRun(p) < 2 * kLeastBlock) return Multiply<PairDot>(pool, p, Folded::kNone);
      }
      return Multiply<QuadDot>(pool, p, Folded::kNone, LongestQuadRun(p));
    }
  }
  if constexpr (kHasBf16Dot) {
    const Folded folded = folds_into_bf16 ? Folded::kBlocks : Folded::kNone;
    if (CanWait(p, folded)) return Multiply<Bf16Dot>(pool, p, folded);
  }
  const bool waits = !p.a.has_blocks() && !p.b.has_blocks() && CanWait(p, Folded::kNone);
  Multiply<FloatDot>(pool, p, waits ? Folded::kNone : Folded::kAll);
}

void Check(const ScaledOperand& operand) {
  const Element& e = operand.element;
  const bool is_float = e.kind == Element::kFloat && e.bits <= 8 && e.mantissa_bits >= 0 &&
                        e.mantissa_bits <= e.bits - 2 && e.bias > -128 && e.bias < 128;
  const bool is_whole =
      (e.kind == Element::kInt8 || e.kind == Element::kNibble) && e.largest > 0 && e.largest <= 128;
  Require(is_float || is_whole, "the elements' format");
  Require(operand.depth > 0 && operand.block > 0, "the summed axis");
  Require(!operand.has_blocks() || operand.block % kLeastBlock == 0, "the blocks");
  const int64_t rows = operand.rows();
  const int64_t bytes = e.kind == Element::kNibble ? Ceil(operand.depth, 2) : operand.depth;
  Require(rows && operand.codes.type == Type::kU8 && operand.codes.HasShape(1, 1, rows, bytes),
          "the codes");
  Require(operand.block_scale.type == Type::kF32 &&
              operand.block_scale.HasShape(1, 1, rows, Ceil(operand.depth, operand.block)),
          "the blocks' scales");
  Require(operand.row_scale.Holds(Type::kF32, rows), "the rows' scales");
}

}  // namespace

void kernels::scaled_matmul(const Call& call) {
  const Arrays x = call.Arrays<Arrays>();
  const Settings s = call.Settings<Settings>();
  const Problem p{{x.a_codes, x.a_block_scale, x.a_row_scale, s.a_element, s.depth, s.a_block},
                  {x.b_codes, x.b_block_scale, x.b_row_scale, s.b_element, s.depth, s.b_block},
                  x.out};
  Check(p.a);
  Check(p.b);
  Require(p.out.type == Type::kF32 && p.out.HasShape(1, 1, p.a.rows(), p.b.rows()), "the product");
  MultiplyWithBestDot(call.pool, p, s.folds_into_bf16);
}
