// The second pass of a cast for training: `encoded` of training/passes.py, for both copies at once.
#include <cmath>

#include "bands.h"
#include "elements.h"
#include "runtime/threads.h"

namespace {

constexpr int kTransposedPitch = kTileRows + 16;
constexpr int64_t kScratchFloats = Bands::kFloats + kTileColumns * kTransposedPitch;

// As `_rounding` in training/native_passes.py lists it.
struct Rounding {
  Element element;
  int32_t stochastic, divides, marks_infinity;
  int32_t nan, has_negative_zero;
  float low, high;  // beyond which a value counts as saturated
};

struct Settings {
  Geometry copies[2];
  Rounding roundings[2];
};

// A stored value's counter is `first + row * step + column`.
struct Counters {
  uint32_t seed[2], first, step;
};

struct Operands {
  Array x, factors[2], counters, codes[2], statistics;
};

struct alignas(64) Statistics {
  int32_t amax;
  int64_t saturated, flushed;
};

// All that concerns the copy along one axis.
struct Copy {
  const Geometry& geometry;
  const Rounding& rounding;
  const Array &factors, &codes;
  Counters counters;
  int64_t length;  // of a stored row
};

// Up to `kSpan` values of each of some stored rows, with zeros up to a multiple of 64.
struct Piece {
  const float* values;
  int pitch, rows;
  int64_t row, column;
};

// A stored row's factors for one piece.
struct Factors {
  const float* first;
  int shift, last;

  INLINE float At(int column) const { return first[std::min(column >> shift, last)]; }
};

constexpr int32_t kQuietNan = 0x7FC00000;

INLINE I32 Counted(I32 count, I32 mask) { return count - mask; }

template <bool divides, class T>
INLINE T Scaled(T value, float factor) {
  return divides ? value / std::fabs(factor) : value * factor;
}

// The rare cases, which the vector loop leaves out.
void Mend(const Rounding& r, const float* values, Factors factors, int count, uint8_t* codes) {
  for (int i = 0; i < count; ++i) {
    const float factor = factors.At(i);
    const float scaled = r.divides ? Scaled<true>(values[i], factor) : values[i] * factor;
    if (std::isnan(scaled) || (r.marks_infinity && std::isinf(values[i]))) codes[i] = r.nan;
  }
}

template <Kind kind, bool stochastic, bool divides>
void Encode(const Copy& copy, const Piece& piece, Statistics& statistics) {
  const Rounding r = copy.rounding;
  const Element e = r.element;
  const Counters counters = copy.counters;
  const int count = std::min<int64_t>(kSpan, copy.length - piece.column);
  const int per_byte = e.bits == 4 ? 2 : 1;
  const int64_t codes_pitch = copy.codes.columns();
  uint8_t* to = copy.codes.row(piece.row) + piece.column / per_byte;

  const int64_t blocks = copy.factors.columns(),
                factors_pitch = copy.factors.rows() > 1 ? blocks : 0;
  const int64_t block = blocks > 1 ? piece.column / copy.geometry.block : 0;
  Factors factors{copy.factors.as<float>() + piece.row * factors_pitch + block,
                  __builtin_ctz(copy.geometry.span()),
                  int(std::min<int64_t>(blocks - 1 - block, kSpan))};

  alignas(64) uint8_t codes[kLeastBand][kSpan];
  I32 amax = {}, largest_scaled = {}, saturated = {}, flushed = {};
  for (int row = 0; row < piece.rows; ++row) {
    const float* values = piece.values + row * piece.pitch;
    Factors own = factors;
    own.first += row * factors_pitch;
    RandomWords random(counters.seed,
                       counters.first + (piece.row + row) * counters.step + piece.column);
    for (int at = 0; at < count; at += 4 * kLanes) {
      I32 code[4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        const F32 given = Load<F32>(values + at + i * kLanes);
        const F32 scaled = Scaled<divides>(given, own.At(at + i * kLanes / 16 * 16));
        const I32 size = I32(given) & kMagnitude, magnitude = I32(scaled) & kMagnitude;
        amax = Max(amax, size);
        largest_scaled = Max(largest_scaled, magnitude);
        if constexpr (kind == Kind::kFloat) {
          const I32 without_sign = FloatCode<stochastic>(e, magnitude, random);
          saturated = Counted(saturated, F32(magnitude) > r.high);
          flushed += without_sign == 0 ? Min(size, Splat<I32>(1)) : 0;
          code[i] = WithSign(e, without_sign, I32(scaled));
        } else {
          code[i] = IntegerCode(e, Whole<stochastic>(I32(scaled), 512, random));
          saturated = Counted(Counted(saturated, scaled > r.high), scaled < r.low);
          flushed += code[i] == 0 ? Min(size, Splat<I32>(1)) : 0;
        }
        amax = Pinned(amax), saturated = Pinned(saturated), flushed = Pinned(flushed);
        largest_scaled = Pinned(largest_scaled);
      }
      U8 bytes = Narrowed(code);
      if (!r.has_negative_zero && kind == Kind::kFloat)
        bytes = bytes == uint8_t(1 << (e.bits - 1)) ? 0 : bytes;
      Store(codes[row] + at, bytes);
    }
  }
  statistics.amax = std::max(statistics.amax, Largest(amax));
  statistics.saturated += Sum(saturated);
  statistics.flushed += Sum(flushed);

  const bool finite = Largest(largest_scaled) < kInfinity;
  for (int row = 0; row < piece.rows; ++row, to += codes_pitch, factors.first += factors_pitch) {
    uint8_t* from = codes[row];
    if (!finite) Mend(r, piece.values + row * piece.pitch, factors, count, from);
    if (count == kSpan) {
      UNROLLED for (int i = 0; i < kSpan; i += kVectorBytes) {
        per_byte == 2 ? StoreNibbles(to + i / 2, Load<U8>(from + i))
                      : Store(to + i, Load<U8>(from + i));
      }
      continue;
    }
    from[count] = 0;
    for (int i = 0; per_byte == 2 && i < count; i += kVectorBytes)
      StoreNibbles(from + i / 2, Load<U8>(from + i));
    std::memcpy(to, from, Ceil(count, per_byte));
  }
}

template <Kind kind>
auto EncoderOf(const Rounding& r) {
  if (r.stochastic) return r.divides ? Encode<kind, true, true> : Encode<kind, true, false>;
  return r.divides ? Encode<kind, false, true> : Encode<kind, false, false>;
}

void EncodePiece(const Copy& copy, const Piece& piece, Statistics& statistics) {
  const Rounding& r = copy.rounding;
  const bool is_float = r.element.kind == Kind::kFloat;
  (is_float ? EncoderOf<Kind::kFloat>(r) : EncoderOf<Kind::kInteger>(r))(copy, piece, statistics);
}

void TransposeBand(const float* band, int columns, float* to) {
  for (int column = 0; column < columns; column += kLanes) {
    for (int row = 0; row < kLeastBand; row += kLanes) {
      F32 v[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) v[i] =
          Load<F32>(band + (row + i) * kBandPitch + column);
      Transpose(v);
      UNROLLED for (int i = 0; i < kLanes; ++i)
          Store(to + (column + i) * kTransposedPitch + row, v[i]);
    }
  }
}

void EncodeTile(const Array& x, const Settings& s, const Copy (&copies)[2], const Tile& tile,
                float* scratch, Statistics* statistics) {
  float* transposed = scratch + Bands::kFloats;
  const int rows = s.copies[0].wanted ? Ceil(tile.rows, 64) * 64 : tile.rows;
  Bands(x, s.copies, scratch).ForEach(tile, rows, [&](int axis, int first, const float* values) {
    if (axis == 0) return TransposeBand(values, tile.columns, transposed + first);
    const int height = std::min(kLeastBand, tile.rows - first);
    for (int column = 0; column < tile.columns; column += kSpan) {
      const Piece piece{values + column, kBandPitch, height, tile.row + first,
                        tile.column + column};
      EncodePiece(copies[1], piece, statistics[1]);
    }
  });
  for (int first = 0; s.copies[0].wanted && first < tile.columns; first += kLeastBand) {
    const int height = std::min(kLeastBand, tile.columns - first);
    const float* values = transposed + first * kTransposedPitch;
    EncodePiece(copies[0], {values, kTransposedPitch, height, tile.column + first, tile.row},
                statistics[0]);
  }
}

Copy CheckedCopy(const Operands& a, const Settings& s, int axis) {
  const Geometry& g = s.copies[axis];
  const int64_t shape[2] = {a.x.rows(), a.x.columns()};
  const int64_t rows = shape[1 - axis], length = g.Padded(shape[axis]);
  const Copy copy{
      g,     s.roundings[axis], a.factors[axis], a.codes[axis], a.counters.as<Counters>()[axis],
      length};
  if (!g.wanted) return copy;
  const Element& e = copy.rounding.element;
  Require(e.bits >= 2 && e.bits <= 8 && e.kind != Kind::kTable, "a copy's elements");
  const int64_t blocks = g.block ? Ceil(length, g.block) : 1;
  const Array& factors = copy.factors;
  Require(factors.type == Type::kF32 && (factors.rows() == 1 || factors.rows() == rows) &&
              (factors.columns() == 1 || factors.columns() == blocks),
          "the factors");
  Require(copy.codes.type == Type::kU8 &&
              copy.codes.HasShape(1, 1, rows, Ceil(length, e.bits == 4 ? 2 : 1)),
          "the codes");
  return copy;
}

}  // namespace

// Codes take a byte each, or half of one if they have 4 bits. Copies are in the order of their
// axes.
void kernels::cast_codes(const Call& call) {
  const Operands a = call.Arrays<Operands>();
  const Settings s = call.Settings<Settings>();
  CheckMatrix(a.x, s.copies);
  Require(a.counters.Holds(Type::kU32, 2 * sizeof(Counters) / 4), "the counters");
  Require(a.statistics.Holds(Type::kF32, 2 * 3), "the statistics");
  const Copy copies[2] = {CheckedCopy(a, s, 0), CheckedCopy(a, s, 1)};

  const int workers = Workers(call.pool, a.x.size());
  const Scratch<float> scratch(workers * kScratchFloats);
  const Scratch<Statistics> found(2 * workers);
  std::fill_n(&found[0], 2 * workers, Statistics{});
  ForEach(call.pool, workers, TileCount(a.x), [&](int64_t index, int worker) {
    const Tile tile = TileAt(a.x, index);
    EncodeTile(a.x, s, copies, tile, scratch + worker * kScratchFloats, found + 2 * worker);
  });

  for (int axis = 0; axis < 2; ++axis) {
    Statistics all = {};
    for (int worker = 0; worker < workers; ++worker) {
      const Statistics& own = found[2 * worker + axis];
      all = {std::max(all.amax, own.amax), all.saturated + own.saturated,
             all.flushed + own.flushed};
    }
    float* out = a.statistics.as<float>() + 3 * axis;
    Store(out, all.amax > kInfinity ? kQuietNan : all.amax);
    out[1] = all.saturated;
    out[2] = all.flushed;
  }
}
