#include "bands.h"

namespace {

int PaddedColumns(const Tile& tile) { return Ceil(tile.columns, kSpan) * kSpan; }

float SignedNormalizer(const Geometry& g, int index) {
  index &= g.points - 1;
  return g.signs[index / 32] >> index % 32 & 1 ? -g.normalizer : g.normalizer;
}

void Butterflies(float* a, float* b, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 first = Load<F32>(a + i), second = Load<F32>(b + i);
    Store(a + i, first + second);
    Store(b + i, first - second);
  }
}

// The stages whose pairs lie in one vector.
template <int Stride = 1>
INLINE F32 ButterfliesWithin(F32 v, int points) {
  if constexpr (Stride < kLanes) {
    if (Stride >= points) return v;
    constexpr std::make_index_sequence<kLanes> kEach;
    const F32 signs = Blended<Stride>(Splat<F32>(1.f), Splat<F32>(-1.f), kEach);
    return ButterfliesWithin<2 * Stride>(Swapped<Stride>(v, kEach) + v * signs, points);
  }
  return v;
}

// The stages whose pairs lie in different vectors of `v`.
template <int Stride = 1>
INLINE void ButterfliesAcross(F32 (&v)[kLeastBand], int points) {
  if (Stride >= points) return;
  UNROLLED for (int i = 0; i < kLeastBand; ++i) {
    if (i & Stride) continue;
    const F32 first = v[i], second = v[i | Stride];
    v[i] = first + second;
    v[i | Stride] = first - second;
  }
  if constexpr (2 * Stride < kLeastBand) ButterfliesAcross<2 * Stride>(v, points);
}

INLINE F32 RoundedToFp16(F32 x) {
  const I32 magnitude = I32(x) & kMagnitude;
  const I32 binade = Min(Max(magnitude & kInfinity, Splat<I32>(113 << 23)), Splat<I32>(143 << 23));
  const F32 magic = F32(binade + (13 << 23));  // whose last place is that of fp16
  const F32 rounded = (F32(magnitude) + magic) - magic;
  return F32((rounded > 65504.f ? kInfinity : I32(rounded)) | (I32(x) & ~kMagnitude));
}

template <class Widened>
INLINE void WidenRow(const uint8_t* from, int bytes, int count, int64_t ahead, float* to,
                     Widened widened) {
  int i = 0;
  for (; i + 16 <= count; i += 16) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + (i + ahead) * bytes), 0, 2);
    UNROLLED for (int j = 0; j < 16; j += kLanes)
        Store(to + i + j, widened(from + (i + j) * bytes));
  }
  if (i == count) return;
  uint8_t rest[64] = {};
  std::memcpy(rest, from + i * bytes, (count - i) * bytes);
  UNROLLED for (int j = 0; j < 16; j += kLanes) Store(to + i + j, widened(rest + j * bytes));
}

}  // namespace

void CheckMatrix(const Array& x, const Geometry (&copies)[2]) {
  Require((x.IsFloat32OrBf16() || x.type == Type::kF16) && x.size() && x.rows() == x.shape[2],
          "the matrix to cast");
  Require(copies[0].wanted + copies[1].wanted > 0, "the copies");
  for (const Geometry& g : copies) {
    Require(g.block == 16 || g.block == 32 || g.block == 64 || (g.block >= 0 && !(g.block % kSpan)),
            "a copy's block");
    Require(g.points > 0 && kSpan % g.points == 0, "a copy's Hadamard transform");
  }
}

int64_t TileCount(const Array& x, int width) {
  return Ceil(x.rows(), kTileRows) * Ceil(x.columns(), width);
}

Tile TileAt(const Array& x, int width, int64_t index) {
  const int64_t across = Ceil(x.columns(), width);
  const int64_t row = index / across * kTileRows, column = index % across * width;
  return {row, column, int(std::min<int64_t>(kTileRows, x.rows() - row)),
          int(std::min<int64_t>(width, x.columns() - column))};
}

Prefetcher::Prefetcher(const Array& x, int64_t index, int values) {
  if (index >= TileCount(x, kTileColumns)) return;
  const Tile tile = TileAt(x, kTileColumns, index);
  row_ = x.row(tile.row) + tile.column * x.item_bytes;
  pitch_ = x.row_bytes();
  rows_left_ = tile.rows;
  width_ = tile.columns * x.item_bytes;
  step_ = values * x.item_bytes;
}

void Bands::Widen(const Tile& tile, int first, float* to) const {
  for (int row = first; row < first + kLeastBand; ++row, to += kBandPitch) {
    const int count = row < tile.rows ? tile.columns : 0;
    if (count) {
      const uint8_t* from = x_.row(tile.row + row) + tile.column * x_.item_bytes;
      if (x_.type == Type::kF32) {
        WidenRow(from, 4, count, tile.ahead, to, [](const void* at) { return Load<F32>(at); });
      } else if (x_.type == Type::kBf16) {
        WidenRow(from, 2, count, tile.ahead, to, [](const void* at) { return LoadBf16(at); });
      } else {
        WidenRow(from, 2, count, tile.ahead, to, [](const void* at) { return LoadFp16(at); });
      }
    }
    std::fill(to + count, to + PaddedColumns(tile), 0.f);
  }
}

const float* Bands::RotatedAlongRows(const Tile& tile, const float* values) {
  const Geometry& g = copies_[1];
  const int points = g.points, columns = PaddedColumns(tile), period = std::max(points, kLanes);
  float factors[kSpan];
  for (int i = 0; i < period; ++i) factors[i] = SignedNormalizer(g, i);
  for (int row = 0; row < kLeastBand; ++row) {
    float* to = rotated_ + row * kBandPitch;
    for (int i = 0; i < columns; i += kLanes) {
      const F32 factor = Load<F32>(factors + (i & (period - 1)));
      // Pinned, the product is rounded before any sum.
      const F32 term = Pinned(Load<F32>(values + row * kBandPitch + i) * factor);
      Store(to + i, ButterfliesWithin(term, points));
    }
    for (int stride = kLanes; stride < points; stride *= 2) {
      for (int i = 0; i < columns; i += 2 * stride) Butterflies(to + i, to + i + stride, stride);
    }
  }
  if (g.rounds_rotation) RoundRotation(rotated_, kLeastBand, columns);
  return rotated_;
}

void Bands::RotateAlongColumns(const Tile& tile, int height) {
  const Geometry& g = copies_[0];
  const int points = g.points, columns = PaddedColumns(tile);
  for (int top = 0; top < height; top += kLeastBand) {
    float factors[kLeastBand];
    for (int i = 0; i < kLeastBand; ++i) factors[i] = SignedNormalizer(g, top + i);
    for (int column = 0; column < columns; column += kLanes) {
      float* at = band_ + top * kBandPitch + column;
      F32 v[kLeastBand];
      UNROLLED for (int i = 0; i < kLeastBand; ++i) v[i] =
          Pinned(Load<F32>(at + i * kBandPitch) * factors[i]);
      ButterfliesAcross(v, points);
      UNROLLED for (int i = 0; i < kLeastBand; ++i) Store(at + i * kBandPitch, v[i]);
    }
  }
  for (int stride = kLeastBand; stride < points; stride *= 2) {
    for (int row = 0; row < height; ++row) {
      float* at = band_ + row * kBandPitch;
      if (!(row & stride)) Butterflies(at, at + stride * kBandPitch, columns);
    }
  }
  if (g.rounds_rotation) RoundRotation(band_, height, columns);
}

void Bands::RoundRotation(float* values, int rows, int columns) const {
  const Type type = x_.type;
  for (int row = 0; type != Type::kF32 && row < rows; ++row, values += kBandPitch) {
    for (int i = 0; i < columns; i += kLanes) {
      const F32 v = Load<F32>(values + i);
      Store(values + i, type == Type::kBf16 ? F32(U32(ToBf16(v)) << 16) : RoundedToFp16(v));
    }
  }
}
