// The first pass of a cast for training: `maxima` of training/passes.py, for both copies at once.
#include "bands.h"
#include "runtime/threads.h"

namespace {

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

void TileMaxima(const Operands& a, const Geometry (&copies)[2], const Tile& tile, float* scratch) {
  alignas(64) int32_t of_columns[kTileColumns], of_rows[kLeastBand * kTileColumns / 16];
  const int rows = copies[0].Padded(tile.rows);
  Bands(a.x, copies, scratch).ForEach(tile, rows, [&](int axis, int first, const float* values) {
    const int span = copies[axis].span();
    const Array& out = a.along[axis];
    if (axis == 0) {
      AlongColumns(values, tile.columns, first % span == 0, of_columns);
      const int next = first + kLeastBand;
      if (next % span == 0 || next >= rows)
        std::memcpy(out.row((tile.row + first) / span) + 4 * tile.column, of_columns,
                    4 * tile.columns);
      return;
    }
    const int columns = copies[1].Padded(tile.columns), spans = Ceil(columns, span);
    AlongRows(values, columns, span, of_rows);
    uint8_t* to = out.row(tile.row + first) + tile.column / span * 4;
    const int across = kTileColumns / span;
    for (int row = 0; row < std::min(kLeastBand, tile.rows - first); ++row)
      std::memcpy(to + row * out.row_bytes(), of_rows + row * across, 4 * spans);
  });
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
  ForEach(call.pool, workers, TileCount(a.x), [&](int64_t index, int worker) {
    TileMaxima(a, s.copies, TileAt(a.x, index), scratch + worker * Bands::kFloats);
  });
}
