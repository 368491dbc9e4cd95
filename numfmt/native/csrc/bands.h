// A matrix as tiles, each read a band of rows at a time, and the Hadamard transform of a band.
// The operations are those of `stored_rows` in training/passes.py, in their order.
#pragma once

#include <algorithm>

#include "runtime/call.h"
#include "simd/simd.h"

constexpr int kSpan = 128;  // No transform crosses a multiple of this, nor does a shorter block.
constexpr int kTileRows = kSpan, kTileColumns = 2 * kSpan;
constexpr int kLeastBand = 16;                 // rows, which stay in L1
constexpr int kBandPitch = kTileColumns + 16;  // a power of two would crowd a column into few sets

// How the copy along one axis is laid out, as `_geometry` in training/native_passes.py lists it.
struct Geometry {
  int32_t wanted, block, points, rounds_rotation;
  float normalizer;
  uint32_t signs[kSpan / 32];

  // The values whose maximum is taken together. Longer blocks have several spans.
  int span() const { return block && block < kSpan ? block : kSpan; }
  int64_t Padded(int64_t length) const { return Ceil(length, points) * points; }
};

struct Tile {
  int64_t row, column;
  int rows, columns;  // that lie in the matrix
  int64_t ahead = 0;  // As each value is read, the one this many places on is fetched.
};

// Throws unless `x` is a matrix of floats, and the kernels take both geometries.
void CheckMatrix(const Array& x, const Geometry (&copies)[2]);

// Tiles of `kTileRows` by `width`, in row-major order.
int64_t TileCount(const Array& x, int width);
Tile TileAt(const Array& x, int width, int64_t index);

// Fetches a tile into the cache in small steps, between other work. A tile's rows are too short for
// the processor to see them coming.
class Prefetcher {
 public:
  // Each step fetches this many `values`. An `index` past the last tile fetches nothing.
  Prefetcher(const Array& x, int64_t index, int values);

  INLINE void Advance() {
    if (rows_left_ <= 0) return;
    const int end = std::min(at_ + step_, width_);
    for (int i = at_; i < end; i += 64) __builtin_prefetch(row_ + i, 0, 2);
    at_ = end;
    if (end == width_ && --rows_left_) row_ += pitch_, at_ = 0;
  }

 private:
  const uint8_t* row_ = nullptr;
  int64_t pitch_ = 0;
  int rows_left_ = 0, width_ = 0, step_ = 0, at_ = 0;  // the last three in bytes
};

// Widens rows of tiles, and transforms them. Each worker has its own.
class Bands {
 public:
  static constexpr int64_t kFloats = (kSpan + kLeastBand) * kBandPitch;

  Bands(const Array& x, const Geometry (&copies)[2], float* scratch)
      : x_(x), copies_(copies), band_(scratch), rotated_(scratch + kSpan * kBandPitch) {}

  // Calls `use(axis, first, values)` for each copy and each `kLeastBand` rows from `first` in the
  // tile, up to `rows`. The values are rotated, in the matrix's own order, with zeros past its end.
  template <class Use>
  void ForEach(const Tile& tile, int rows, const Use& use) {
    const int height = std::max(kLeastBand, copies_[0].points);
    for (int top = 0; top < rows; top += height) {
      for (int row = 0; row < height; row += kLeastBand) {
        float* values = band_ + row * kBandPitch;
        Widen(tile, top + row, values);
        if (copies_[1].wanted && top + row < tile.rows)
          use(1, top + row, copies_[1].points > 1 ? RotatedAlongRows(tile, values) : values);
      }
      if (copies_[0].points > 1) RotateAlongColumns(tile, height);
      for (int row = 0; copies_[0].wanted && row < height; row += kLeastBand)
        use(0, top + row, band_ + row * kBandPitch);
    }
  }

 private:
  void Widen(const Tile& tile, int first, float* to) const;
  const float* RotatedAlongRows(const Tile& tile, const float* values);
  void RotateAlongColumns(const Tile& tile, int height);
  void RoundRotation(float* values, int rows, int columns) const;

  const Array& x_;
  const Geometry (&copies_)[2];
  float *const band_, *const rotated_;
};
