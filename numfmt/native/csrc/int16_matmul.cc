// The product of two float matrices in 16-bit integers, which multiply twice as fast as float32.
//
// The summed axis is cut into runs. Each row's run is scaled to a Euclidean norm just under 2^15
// and rounded, so by Cauchy and Schwarz no sum of products overflows 32 bits. Each result is summed
// in the same order whatever the number of threads.
#include "rows.h"
#include "runtime/threads.h"

namespace {

constexpr int kRun = 256;
constexpr int kRunWords = kRun / 2;
constexpr float kNorm = 32700;  // which leaves room for what rounding adds
constexpr int kSpanRuns = 8;    // are packed at once
constexpr int kTileRows = kLanes / 2;
constexpr int kTilePanels = kLanes == 16 ? 3 : 2;
constexpr int kTileColumns = kTilePanels * kLanes;
constexpr int kStripTiles = kLanes == 16 ? 1 : 2;
constexpr int kStripPanels = kStripTiles * kTilePanels;  // a task's share of the right operand

struct Arrays {
  Array a, b, addend, out;
};

struct Settings {
  int32_t a_is_transposed, b_is_transposed;  // whether the summed axis is the first
  int32_t is_symmetric;                      // whether `a` stands for `b` too
};

// One run of kLanes rows, a row in each lane. A word holds two values that are kLanes apart.
struct Panel {
  U32 words[kRunWords];
  F32 scales;
};

// The panels of kLanes rows, for each run of a span.
typedef Panel Band[kSpanRuns];

// These scale the runs of kLanes rows, given each one's largest magnitude as bits.
class Scaling {
 public:
  explicit Scaling(I32 largest)
      : is_usable_(largest < kTooLarge), unit_(F32(Max(largest, Splat<I32>(kLeast)))) {}

  // Values are multiplied by this before they are squared, which keeps the squares within float32.
  F32 inverse_unit() const { return 1 / unit_; }

  void SetSquares(F32 squares) {
    for (int lane = 0; lane < kLanes; ++lane) norm_[lane] = std::sqrt(std::max(squares[lane], 1.f));
  }

  F32 factors() const { return kNorm / norm_ / unit_; }
  F32 scales() const { return is_usable_ ? norm_ / kNorm * unit_ : Splat<F32>(NAN); }

 private:
  static constexpr int32_t kLeast = (127 - 100) << 23, kTooLarge = (127 + 126) << 23;
  const I32 is_usable_;
  const F32 unit_;
  F32 norm_{};
};

INLINE I32 Magnitude(F32 x) { return I32(x) & kMagnitude; }

INLINE U32 Paired(F32 low, F32 high, F32 factors) {
  return (U32(Round(low * factors)) & 0xFFFF) | U32(Round(high * factors)) << 16;
}

class Operand {
 public:
  Operand(const Array& array, bool is_transposed) : array_(array), is_transposed_(is_transposed) {}

  int64_t rows() const { return is_transposed_ ? array_.columns() : array_.rows(); }
  int64_t depth() const { return is_transposed_ ? array_.rows() : array_.columns(); }

  // Counts the words of the run that starts at `first`.
  int Words(int64_t first) const {
    return Ceil(std::min<int64_t>(kRun, depth() - first), 2 * kLanes) * kLanes;
  }

  // What lies outside the matrix is packed as zeros.
  void Pack(int64_t row, int64_t first, Panel& panel) const {
    if (array_.item_bytes == 4) {
      is_transposed_ ? PackColumns<4>(row, first, panel) : PackRows<4>(row, first, panel);
    } else {
      is_transposed_ ? PackColumns<2>(row, first, panel) : PackRows<2>(row, first, panel);
    }
  }

 private:
  template <int Bytes>
  INLINE Row Line(int64_t index) const {
    const bool exists = index < array_.rows();
    return Row(array_.row(exists ? index : 0), exists ? array_.columns() : 0, Bytes);
  }

  template <int Bytes>
  void PackColumns(int64_t column, int64_t first, Panel& panel) const {
    const int words = Words(first);
    F32 values[kRun];
    I32 largest = {};
    for (int k = 0; k < 2 * words; ++k) {
      values[k] = Line<Bytes>(first + k).Load(column);
      largest = Max(largest, Magnitude(values[k]));
    }
    Scaling scaling(largest);
    const F32 inverse = scaling.inverse_unit();
    F32 squares[4] = {};
    for (int k = 0; k < 2 * words; k += 4) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        const F32 value = values[k + i] * inverse;
        squares[i] += value * value;
      }
    }
    scaling.SetSquares(squares[0] + squares[1] + squares[2] + squares[3]);
    const F32 factors = scaling.factors();
    for (int word = 0; word < words; word += kLanes) {
      for (int i = 0; i < kLanes; ++i)
        panel.words[word + i] =
            Paired(values[2 * word + i], values[2 * word + kLanes + i], factors);
    }
    panel.scales = scaling.scales();
  }

  template <int Bytes>
  void PackRows(int64_t row, int64_t first, Panel& panel) const {
    const int vectors = 2 * Words(first) / kLanes;
    F32 values[kRun / kLanes][kLanes];
    I32 largest[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      const Row line = Line<Bytes>(row + r);
      I32 most = {};
      for (int v = 0; v < vectors; ++v) {
        values[v][r] = line.Load(first + v * kLanes);
        most = Max(most, Magnitude(values[v][r]));
      }
      largest[r] = most;
    }
    Scaling scaling(FoldEach(largest, [](I32 a, I32 b) { return Max(a, b); }));
    const F32 inverse = scaling.inverse_unit();
    F32 squares[kLanes] = {};
    for (int v = 0; v < vectors; ++v) {
      UNROLLED for (int r = 0; r < kLanes; ++r) {
        const F32 value = values[v][r] * inverse[r];
        squares[r] += value * value;
      }
    }
    scaling.SetSquares(FoldEach(squares, [](F32 a, F32 b) { return a + b; }));
    const F32 factors = scaling.factors();
    for (int v = 0; v < vectors; v += 2) {
      U32 square[kLanes];
      UNROLLED for (int r = 0; r < kLanes; ++r) square[r] =
          Paired(values[v][r], values[v + 1][r], Splat<F32>(factors[r]));
      Transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i) panel.words[v / 2 * kLanes + i] = square[i];
    }
    panel.scales = scaling.scales();
  }

  const Array array_;
  const bool is_transposed_;
};

typedef F32 Tile[kTileRows][kTilePanels];

// Adds one run's products of the rows from lane `first` of `left` with those of the `right` bands.
// It is a function of its own so that its sums get the registers.
__attribute__((noinline)) void AddRun(const Panel& left, int first, const Band* right, int run,
                                      int words, Tile& tile) {
  I32 sums[kTileRows][kTilePanels];
  UNROLLED for (int r = 0; r < kTileRows; ++r) {
    UNROLLED for (int c = 0; c < kTilePanels; ++c) sums[r][c] = I32{};
  }
  const uint8_t* rows = reinterpret_cast<const uint8_t*>(left.words) + 4 * first;
  int word = 0;
  do {
    U32 columns[kTilePanels];
    UNROLLED for (int c = 0; c < kTilePanels; ++c) columns[c] = Pinned(right[c][run].words[word]);
    UNROLLED for (int r = 0; r < kTileRows; ++r) {
      const U32 row = Splat<U32>(Load<uint32_t>(rows + word * kVectorBytes + 4 * r));
      UNROLLED for (int c = 0; c < kTilePanels; ++c) sums[r][c] =
          DotPairs(sums[r][c], I16(row), I16(columns[c]));
    }
  } while (++word != words);
  UNROLLED for (int r = 0; r < kTileRows; ++r) {
    UNROLLED for (int c = 0; c < kTilePanels; ++c) tile[r][c] +=
        ToFloat(sums[r][c]) * left.scales[first + r] * right[c][run].scales;
  }
}

// Adds the products over one span of the summed axis to the result.
class Span {
 public:
  // `addend` may be null, or the result itself.
  Span(const Operand& a, int64_t first, const Array* addend, const Array& out)
      : a_(a),
        first_(first),
        runs_(std::min<int64_t>(kSpanRuns, Ceil(a.depth() - first, kRun))),
        addend_(addend),
        out_(out) {}

  void Pack(const Operand& operand, int64_t row, int count, Band* bands) const {
    for (int run = 0; run < runs_; ++run) {
      for (int band = 0; band < count; ++band)
        operand.Pack(row + band * kLanes, first_ + run * kRun, bands[band][run]);
    }
  }

  // Multiplies the left operand's first `rows` rows by the strip that starts at `column`.
  void Multiply(const Band* left, int64_t rows, const Band* strip, int64_t column) const {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      for (int i = 0; i < kStripTiles && column + i * kTileColumns < out_.columns(); ++i)
        MultiplyTile(left[row / kLanes], row, strip + i * kTilePanels, column + i * kTileColumns);
    }
  }

 private:
  void MultiplyTile(const Band& left, int64_t row, const Band* right, int64_t column) const {
    const int rows = std::min<int64_t>(kTileRows, out_.rows() - row);
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < kTileColumns; c += 16)
        __builtin_prefetch(
            reinterpret_cast<void*>(uintptr_t(out_.row(row + r)) + 4 * (column + c)));
    }
    Tile tile;
    UNROLLED for (int r = 0; r < kTileRows; ++r) {
      UNROLLED for (int c = 0; c < kTilePanels; ++c) tile[r][c] = F32{};
    }
    for (int run = 0; run < runs_; ++run)
      AddRun(left[run], row % kLanes, right, run, a_.Words(first_ + run * kRun), tile);
    for (int r = 0; r < rows; ++r) {
      const Row to(out_.row(row + r), out_.columns(), 4);
      const Row from((addend_ ? *addend_ : out_).row(row + r), addend_ ? out_.columns() : 0, 4);
      UNROLLED for (int c = 0; c < kTilePanels; ++c)
          to.Store(column + c * kLanes, from.Load(column + c * kLanes) + tile[r][c]);
    }
  }

  const Operand& a_;
  const int64_t first_;
  const int runs_;
  const Array* const addend_;
  const Array& out_;
};

// Fills kLanes rows of a square matrix, as far as the diagonal, from the upper triangle.
void Mirror(const Array& matrix, int64_t first) {
  const int64_t size = matrix.columns(), end = std::min(size, first + kLanes);
  float* const data = matrix.as<float>();
  const int64_t whole = end == first + kLanes ? first : 0;
  for (int64_t column = 0; column < whole; column += kLanes) {
    U32 square[kLanes];
    UNROLLED for (int i = 0; i < kLanes; ++i) square[i] =
        Load<U32>(data + (column + i) * size + first);
    Transpose(square);
    UNROLLED for (int i = 0; i < kLanes; ++i) Store(data + (first + i) * size + column, square[i]);
  }
  for (int64_t column = whole; column < end; ++column) {
    for (int64_t row = std::max(first, column + 1); row < end; ++row)
      data[row * size + column] = data[column * size + row];
  }
}

bool IsMatrixOfFloats(const Array& array) {
  return array.IsFloat32OrBf16() && array.size() && array.shape[0] * array.shape[1] == 1;
}

}  // namespace

void kernels::int16_matmul(const Call& call) {
  const Arrays x = call.Arrays<Arrays>();
  const Settings s = call.Settings<Settings>();
  Require(IsMatrixOfFloats(x.a), "the left operand");
  Require(s.is_symmetric ? !x.b.size() : IsMatrixOfFloats(x.b), "the right operand");
  const Operand a(x.a, s.a_is_transposed), b = s.is_symmetric ? a : Operand(x.b, s.b_is_transposed);
  Require(a.depth() == b.depth(), "the summed axis");
  Require(x.out.type == Type::kF32 && x.out.HasShape(1, 1, a.rows(), b.rows()), "the product");
  Require(!x.addend.size() ||
              (x.addend.type == Type::kF32 && x.addend.HasShape(1, 1, a.rows(), b.rows())),
          "the addend");

  Pool& pool = call.pool;
  const int workers = Workers(pool, double(x.out.size()) * a.depth() / (4 * kLanes));
  const int64_t left_strips = Ceil(a.rows(), kStripPanels * kLanes);
  const int64_t strips = Ceil(b.rows(), kStripPanels * kLanes);
  const Scratch<Band> left(left_strips * kStripPanels), right(workers * kStripPanels);
  for (int64_t first = 0; first < a.depth(); first += kSpanRuns * kRun) {
    const Span span(a, first, first ? &x.out : x.addend.size() ? &x.addend : nullptr, x.out);
    ForEach(pool, workers, left_strips, [&](int64_t strip, int) {
      span.Pack(a, strip * kStripPanels * kLanes, kStripPanels, left + strip * kStripPanels);
    });
    ForEach(pool, workers, strips, [&](int64_t index, int worker) {
      if (s.is_symmetric) {
        const int64_t strip = strips - 1 - index;  // the tallest first
        const int64_t column = strip * kStripPanels * kLanes;
        const int64_t rows = std::min(a.rows(), column + kStripPanels * kLanes);
        return span.Multiply(left, rows, left + strip * kStripPanels, column);
      }
      Band* const own = right + worker * kStripPanels;
      span.Pack(b, index * kStripPanels * kLanes, kStripPanels, own);
      span.Multiply(left, a.rows(), own, index * kStripPanels * kLanes);
    });
  }
  if (s.is_symmetric) {
    ForEach(pool, workers, Ceil(a.rows(), kLanes),
            [&](int64_t band, int) { Mirror(x.out, band * kLanes); });
  }
}
