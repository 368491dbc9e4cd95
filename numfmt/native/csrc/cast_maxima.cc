// The first pass of a cast for training: `maxima` of training/passes.py, for both copies at once.
#include "bands.h"
#include "runtime/threads.h"

namespace {

constexpr int kTaskColumns = 16 * kTileColumns;

struct Operands {
  Array x, along[2];
};

struct Settings {
  Geometry copies[2];
};

INLINE I32 Magnitudes(const float* from) { return Load<I32>(from) & kMagnitude; }

// Takes a band into the maxima of its columns, which it starts afresh if it is the `first`.
void AlongColumns(const float* values, int columns, bool first, int32_t* maxima) {
  for (int column = 0; column < columns; column += kLanes) {
    I32 largest = first ? I32{} : Load<I32>(maxima + column);
    UNROLLED for (int row = 0; row < kLeastBand; ++row) largest =
        Max(largest, Magnitudes(values + row * kBandPitch + column));
    Store(maxima + column, largest);
  }
}

// The maximum of each span of a band, in the order of its rows, as if all were `kTileColumns` long.
void AlongRows(const float* values, int columns, int span, int32_t* maxima) {
  const int across = kTileColumns / span, shift = __builtin_ctz(across);
  for (int first = 0; first < kLeastBand * across; first += kLanes) {
    I32 largest[kLanes];
    UNROLLED for (int j = 0; j < kLanes; ++j) {
      const int column = ((first + j) & (across - 1)) * span;
      const float* from = values + ((first + j) >> shift) * kBandPitch;
      from += column < columns ? column : 0;
      largest[j] = Magnitudes(from);
      for (int i = kLanes; i < span; i += kLanes)
        largest[j] = Max(largest[j], Magnitudes(from + i));
    }
    Store(maxima + first, FoldEach(largest, [](I32 a, I32 b) { return Max(a, b); }));
  }
}

// `of_columns` carries the maxima of the tile's columns from the tile above it, within a span.
void TileMaxima(const Operands& a, const Geometry (&copies)[2], const Tile& tile, float* scratch,
                int32_t* of_columns) {
  const int64_t all_rows = copies[0].Padded(a.x.rows());
  Bands(a.x, copies, scratch)
      .ForEach(tile, tile.rows, [&](int axis, int first, const float* values) {
        const int span = copies[axis].span();
        const int64_t top = tile.row + first, next = top + kLeastBand;
        const Array& out = a.along[axis];
        if (axis == 0) {
          AlongColumns(values, tile.columns, !(top & (span - 1)), of_columns);
          if (!(next & (span - 1)) || next >= all_rows)
            std::memcpy(out.row(top / span) + 4 * tile.column, of_columns, 4 * tile.columns);
          return;
        }
        alignas(64) int32_t of_rows[kLeastBand * kTileColumns / 16];
        const int columns = copies[1].Padded(tile.columns), spans = Ceil(columns, span);
        const int across = kTileColumns / span, rows = std::min(kLeastBand, tile.rows - first);
        AlongRows(values, columns, span, of_rows);
        const int64_t pitch = out.columns();
        int32_t* to = out.as<int32_t>() + top * pitch + tile.column / span;
        for (int row = 0; row < rows; ++row) {
          for (int i = 0; i < spans; ++i) to[row * pitch + i] = of_rows[row * across + i];
        }
      });
}

// A task is wide, and its tiles are one band high, so that memory is read along its rows.
void TaskMaxima(const Operands& a, const Geometry (&copies)[2], const Tile& task, float* scratch) {
  alignas(64) int32_t of_columns[kTaskColumns];
  const int height = std::max(kLeastBand, copies[0].points);
  for (int row = 0; row < task.rows; row += height) {
    for (int column = 0; column < task.columns; column += kTileColumns) {
      const bool is_last = column + kTileColumns >= task.columns;
      const int64_t ahead = is_last ? height * a.x.columns() - column : kTileColumns;
      const Tile tile{task.row + row, task.column + column, std::min(height, task.rows - row),
                      std::min(kTileColumns, task.columns - column), ahead};
      TileMaxima(a, copies, tile, scratch, of_columns + column);
    }
  }
}

}  // namespace

// The largest magnitude's bits in each span: `[spans, N]` along axis 0, `[M, spans]` along axis 1.
void kernels::cast_maxima(const Call& call) {
  const Operands a = call.Arrays<Operands>();
  const Settings s = call.Settings<Settings>();
  CheckMatrix(a.x, s.copies);
  for (int axis = 0; axis < 2; ++axis) {
    const Geometry& g = s.copies[axis];
    int64_t shape[2] = {a.x.rows(), a.x.columns()};
    shape[axis] = Ceil(g.Padded(shape[axis]), g.span());
    const Array& out = a.along[axis];
    Require(!g.wanted || (out.type == Type::kU32 && out.HasShape(1, 1, shape[0], shape[1])),
            "the maxima");
  }
  const int workers = Workers(call.pool, a.x.size() / 4);
  const Scratch<float> scratch(workers * Bands::kFloats);
  ForEach(call.pool, workers, TileCount(a.x, kTaskColumns), [&](int64_t index, int worker) {
    TaskMaxima(a, s.copies, TileAt(a.x, kTaskColumns, index), scratch + worker * Bands::kFloats);
  });
}
