// Cholesky's factorization, and the solution of triangular systems, in float32.
//
// Both find `y` in `transpose(r) * y = b` from the top row down, for an upper triangular `r`. For
// the factorization, `b` is the matrix and `y` is `r` itself. Columns are held in panels, each of
// which one thread computes, so the number of threads does not change a result.
#include "rows.h"
#include "runtime/threads.h"

namespace {

constexpr int kTileRows = 4;
constexpr int kVectors = kLanes == 16 ? 4 : 3;
constexpr int kWidth = kVectors * kLanes;

// One row of a panel.
struct Line {
  F32 vectors[kVectors];

  float operator[](int column) const {
    return Load<float>(reinterpret_cast<const uint8_t*>(vectors) + 4 * column);
  }
  void Set(int column, float value) { vectors[column / kLanes][column % kLanes] = value; }
};

// An upper triangular matrix, padded to whole panels. A panel ends where it leaves the diagonal.
class Triangle {
 public:
  explicit Triangle(int64_t size) : panels_(Ceil(size, kWidth)), lines_(Start(panels_)) {}

  int64_t panels() const { return panels_; }
  Line* operator[](int64_t panel) const { return lines_ + Start(panel); }

 private:
  static int64_t Start(int64_t panel) { return kWidth * panel * (panel + 1) / 2; }

  const int64_t panels_;
  const Scratch<Line> lines_;
};

// Reads the first `rows` rows of one panel of a matrix, which is padded with zeros.
void Read(const Array& matrix, int64_t panel, int64_t rows, Line* to) {
  for (int64_t row = 0; row < rows; ++row) {
    const bool exists = row < matrix.rows();
    const Row from(matrix.row(exists ? row : 0), exists ? matrix.columns() : 0, 4);
    UNROLLED for (int v = 0; v < kVectors; ++v) to[row].vectors[v] =
        from.Load(panel * kWidth + v * kLanes);
  }
}

// Writes one panel of a matrix, with zeros below the first `rows` rows.
void Write(const Line* from, int64_t panel, int64_t rows, const Array& matrix) {
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    const Row to(matrix.row(row), matrix.columns(), 4);
    UNROLLED for (int v = 0; v < kVectors; ++v)
        to.Store(panel * kWidth + v * kLanes, row < rows ? from[row].vectors[v] : F32{});
  }
}

// Reads the upper triangle of a square matrix, and pads its diagonal with ones.
void ReadTriangle(Pool& pool, int workers, const Array& matrix, const Triangle& to) {
  ForEach(pool, workers, to.panels(), [&](int64_t panel, int) {
    const int64_t end = (panel + 1) * kWidth;
    Read(matrix, panel, end, to[panel]);
    for (int64_t row = matrix.rows(); row < end; ++row) to[panel][row].Set(row % kWidth, 1);
  });
}

// Takes rows `first` to `row` of `y` out of its next kTileRows rows. `r` is the panel of their
// diagonal. This is a function of its own so that its sums get the registers.
__attribute__((noinline)) void Eliminate(const Line* r, int64_t first, int64_t row, Line* y) {
  if (first >= row) return;
  const int column = row % kWidth;
  F32 sums[kTileRows][kVectors];
  UNROLLED for (int i = 0; i < kTileRows; ++i) {
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[i][v] = F32{};
  }
  int64_t k = first;
  do {
    F32 known[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) known[v] = Pinned(y[k].vectors[v]);
    UNROLLED for (int i = 0; i < kTileRows; ++i) {
      const float factor = r[k][column + i];
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * known[v];
    }
  } while (++k != row);
  UNROLLED for (int i = 0; i < kTileRows; ++i) {
    UNROLLED for (int v = 0; v < kVectors; ++v) y[row + i].vectors[v] -= sums[i][v];
  }
}

// Solves for the rows of `y` that meet the diagonal in panel number `panel`, which is `r`. The rows
// before `first` are zero. If `y` is `r`, this factors it.
void Substitute(const Line* r, int64_t panel, int64_t first, Line* y) {
  for (int64_t top = panel * kWidth; top < (panel + 1) * kWidth; top += kTileRows) {
    Eliminate(r, first, top, y);
    for (int64_t row = top; row < top + kTileRows; ++row) {
      const int column = row % kWidth;
      for (int64_t k = top; k < row; ++k) {
        const float factor = r[k][column];
        UNROLLED for (int v = 0; v < kVectors; ++v) y[row].vectors[v] -= factor * y[k].vectors[v];
      }
      float pivot = r[row][column];
      if (y == r) {
        pivot = pivot > 0 ? std::sqrt(pivot) : NAN;
        for (int left = 0; left < column; ++left) y[row].Set(left, 0);
      }
      UNROLLED for (int v = 0; v < kVectors; ++v) y[row].vectors[v] /= pivot;
    }
  }
}

// Counts the rows of zeros at the top of a panel, of which an identity matrix has many.
int64_t LeadingZeros(const Line* lines, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    for (const F32& vector : lines[row].vectors) {
      if (Largest(I32(vector) & kMagnitude)) return row;
    }
  }
  return rows;
}

bool IsMatrix(const Array& array, int64_t rows, int64_t columns) {
  return array.type == Type::kF32 && array.size() && array.HasShape(1, 1, rows, columns);
}

}  // namespace

// If the matrix is not positive definite, the factor's last pivot is NaN.
void kernels::cholesky(const Call& call) {
  struct Arrays {
    Array matrix, out;
  };
  const Arrays x = call.Arrays<Arrays>();
  const int64_t size = x.matrix.columns();
  Require(IsMatrix(x.matrix, size, size), "the matrix");
  Require(IsMatrix(x.out, size, size), "the factor");

  const int workers = Workers(call.pool, double(size) * size * size / (12 * kLanes));
  const Triangle r(size);
  ReadTriangle(call.pool, workers, x.matrix, r);
  Substitute(r[0], 0, 0, r[0]);
  for (int64_t done = 0; done + 1 < r.panels(); ++done) {
    ForEach(call.pool, workers, r.panels() - done - 1, [&](int64_t index, int) {
      const int64_t panel = done + 1 + index;
      Substitute(r[done], done, 0, r[panel]);
      if (index == 0) Substitute(r[panel], panel, 0, r[panel]);  // while other threads are busy
    });
  }
  ForEach(call.pool, workers, r.panels(),
          [&](int64_t panel, int) { Write(r[panel], panel, (panel + 1) * kWidth, x.out); });
}

void kernels::triangular_solve(const Call& call) {
  struct Arrays {
    Array r, b, out;
  };
  const Arrays x = call.Arrays<Arrays>();
  const int64_t size = x.r.columns(), columns = x.b.columns();
  Require(IsMatrix(x.r, size, size), "the triangular matrix");
  Require(IsMatrix(x.b, size, columns), "the right-hand sides");
  Require(IsMatrix(x.out, size, columns), "the solution");

  const int workers = Workers(call.pool, double(size) * size * columns / (4 * kLanes));
  const Triangle r(size);
  ReadTriangle(call.pool, workers, x.r, r);
  const int64_t rows = r.panels() * kWidth;
  const Scratch<Line> lines(workers * rows);
  ForEach(call.pool, workers, Ceil(columns, kWidth), [&](int64_t index, int worker) {
    Line* const y = lines + worker * rows;
    Read(x.b, index, rows, y);
    const int64_t first = LeadingZeros(y, rows);
    for (int64_t panel = first / kWidth; panel < r.panels(); ++panel)
      Substitute(r[panel], panel, first, y);
    Write(y, index, rows, x.out);
  });
}
