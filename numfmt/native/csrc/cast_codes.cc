// The second pass of a cast for training: `encoded` of training/passes.py, for both copies at once.
#include <cmath>

#include "bands.h"
#include "elements.h"
#include "runtime/threads.h"

namespace {

constexpr int32_t kQuietNan = 0x7FC00000;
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

// Factors that divide are not negative.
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

  uint8_t* Destination(int64_t row, int64_t column) const {
    return codes.as<uint8_t>() + row * codes.columns() + (column >> (rounding.element.bits == 4));
  }
};

// Up to `kSpan` values of each of some stored rows, with zeros up to a multiple of 64.
struct Piece {
  const float* values;
  int pitch, rows;
  int64_t row, column;
};

// The factors of a piece.
class Factors {
 public:
  Factors(const Copy& copy, const Piece& piece) {
    const int64_t blocks = copy.factors.columns();
    const int64_t block = blocks > 1 ? piece.column / copy.geometry.block : 0;
    const int shift = __builtin_ctz(copy.geometry.span());
    pitch_ = copy.factors.rows() > 1 ? blocks : 0;
    first_ = copy.factors.as<float>() + piece.row * pitch_ + block;
    for (int run = 0; run < kSpan / 16; ++run)
      offsets_[run] = std::min<int64_t>(16 * run >> shift, blocks - 1 - block);
  }

  INLINE float At(int64_t row, uint64_t column) const {
    return first_[row * pitch_ + offsets_[column / 16]];
  }

  // That row may lie past the array's end.
  INLINE void Prefetch(int64_t row) const {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(first_) + 4 * row * pitch_));
  }

 private:
  const float* first_;
  int64_t pitch_, offsets_[kSpan / 16];
};

typedef uint8_t Codes[kLeastBand][kSpan];  // of a piece, a byte each

// The largest magnitudes in a piece, before and after scaling, and the number that flushed.
struct Seen {
  int32_t amax, largest_scaled, flushed;
};

// Saturation and NaN are left to other loops, which most pieces do not need.
template <Kind kind, bool stochastic, bool divides>
Seen Encode(const Copy& copy, const Piece& piece, const Factors& factors, int count, Codes& codes,
            Prefetcher& prefetcher) {
  const Element e = copy.rounding.element;
  const Counters counters = copy.counters;
  I32 amax = {}, largest_scaled = {}, flushed = {};
  for (int row = 0; row < piece.rows; ++row) {
    prefetcher.Advance();
    factors.Prefetch(row + kLeastBand);
    const uint8_t* destination = copy.Destination(piece.row + row, piece.column);
    __builtin_prefetch(destination, 1);
    if (e.bits != 4) __builtin_prefetch(destination + count - 1 - (count - 1) % 64, 1);
    const float* values = piece.values + row * piece.pitch;
    const uint32_t counter = counters.first + (piece.row + row) * counters.step + piece.column;
    RandomWords random(counters.seed, counter);
    for (int64_t at = 0; at < count; at += 4 * kLanes) {
      I32 code[4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        const F32 given = Load<F32>(values + at + i * kLanes);
        const float factor = factors.At(row, at + i * kLanes / 16 * 16);
        const I32 scaled = I32(divides ? given / factor : given * factor);
        const I32 size = I32(given) & kMagnitude, magnitude = scaled & kMagnitude;
        amax = Max(amax, size);
        largest_scaled = Max(largest_scaled, magnitude);
        if constexpr (kind == Kind::kFloat) {
          code[i] = FloatCode<stochastic>(e, magnitude, random);
        } else {
          code[i] = IntegerCode(e, Whole<stochastic>(scaled, 512, random));
        }
        flushed += code[i] == 0 ? Min(size, Splat<I32>(1)) : 0;
        if constexpr (kind == Kind::kFloat) code[i] = WithSign(e, code[i], scaled);
      }
      Store(codes[row] + at, Narrowed(code));
    }
  }
  return {Largest(amax), Largest(largest_scaled), Sum(flushed)};
}

int CountSaturated(const Rounding& r, const Piece& piece, const Factors& factors, int count) {
  const float low = r.low, high = r.high;
  I32 below = {}, above = {};
  for (int row = 0; row < piece.rows; ++row) {
    for (int at = 0; at < count; at += kLanes) {
      const F32 given = Load<F32>(piece.values + row * piece.pitch + at);
      const F32 scaled = r.divides ? given / factors.At(row, at) : given * factors.At(row, at);
      below -= scaled < low;
      above -= scaled > high;
    }
  }
  return Sum(below + above);
}

void MarkNans(const Rounding& r, const Piece& piece, const Factors& factors, int count,
              Codes& codes) {
  for (int row = 0; row < piece.rows; ++row) {
    for (int at = 0; at < count; ++at) {
      const float given = piece.values[row * piece.pitch + at];
      const float scaled = r.divides ? given / factors.At(row, at) : given * factors.At(row, at);
      if (std::isnan(scaled) || (r.marks_infinity && std::isinf(given))) codes[row][at] = r.nan;
    }
  }
}

void DropSignsOfZeros(const Element& e, int rows, int count, Codes& codes) {
  const uint8_t negative_zero = 1 << (e.bits - 1);
  for (int row = 0; row < rows; ++row) {
    for (int at = 0; at < count; at += kVectorBytes) {
      const U8 bytes = Load<U8>(codes[row] + at);
      Store(codes[row] + at, bytes == negative_zero ? U8{} : bytes);
    }
  }
}

void StoreCodes(const Copy& copy, const Piece& piece, int count, Codes& codes) {
  const bool halves = copy.rounding.element.bits == 4;
  const int64_t pitch = copy.codes.columns();
  uint8_t* to = copy.Destination(piece.row, piece.column);
  for (int row = 0; row < piece.rows; ++row, to += pitch) {
    uint8_t* from = codes[row];
    if (count == kSpan) {
      UNROLLED for (int i = 0; i < kSpan; i += kVectorBytes) {
        const U8 bytes = Load<U8>(from + i);
        halves ? StoreNibbles(to + i / 2, bytes) : Store(to + i, bytes);
      }
      continue;
    }
    from[count] = 0;  // which may be the last byte's spare half
    for (int i = 0; halves && i < count; i += kVectorBytes)
      StoreNibbles(from + i / 2, Load<U8>(from + i));
    std::memcpy(to, from, halves ? Ceil(count, 2) : count);
  }
}

template <Kind kind>
auto EncoderOf(const Rounding& r) {
  if (r.stochastic) return r.divides ? Encode<kind, true, true> : Encode<kind, true, false>;
  return r.divides ? Encode<kind, false, true> : Encode<kind, false, false>;
}

void EncodePiece(const Copy& copy, const Piece& piece, Prefetcher& prefetcher,
                 Statistics& statistics) {
  const Rounding& r = copy.rounding;
  const bool is_float = r.element.kind == Kind::kFloat;
  const auto encode = is_float ? EncoderOf<Kind::kFloat>(r) : EncoderOf<Kind::kInteger>(r);
  const int count = std::min<int64_t>(kSpan, copy.length - piece.column);
  const Factors factors(copy, piece);
  alignas(64) Codes codes;
  const Seen seen = encode(copy, piece, factors, count, codes, prefetcher);
  statistics.amax = std::max(statistics.amax, seen.amax);
  statistics.flushed += seen.flushed;
  if (seen.largest_scaled > Load<int32_t>(&r.high))  // which is no further from zero than `low`
    statistics.saturated += CountSaturated(r, piece, factors, count);
  if (is_float && !r.has_negative_zero) DropSignsOfZeros(r.element, piece.rows, count, codes);
  if (seen.largest_scaled >= kInfinity) MarkNans(r, piece, factors, count, codes);
  StoreCodes(copy, piece, count, codes);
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

void EncodeTile(const Array& x, const Settings& s, const Copy (&copies)[2], int64_t index,
                float* scratch, Statistics* statistics) {
  const Tile tile = TileAt(x, kTileColumns, index);
  // Each row of a piece fetches its share of the next tile.
  Prefetcher prefetcher(x, index + 1, kSpan / (s.copies[0].wanted + s.copies[1].wanted));
  float* transposed = scratch + Bands::kFloats;
  const int rows = s.copies[0].wanted ? Ceil(tile.rows, 64) * 64 : tile.rows;
  Bands(x, s.copies, scratch).ForEach(tile, rows, [&](int axis, int first, const float* values) {
    if (axis == 0) return TransposeBand(values, tile.columns, transposed + first);
    const int height = std::min(kLeastBand, tile.rows - first);
    for (int column = 0; column < tile.columns; column += kSpan) {
      const Piece piece{values + column, kBandPitch, height, tile.row + first,
                        tile.column + column};
      EncodePiece(copies[1], piece, prefetcher, statistics[1]);
    }
  });
  for (int first = 0; s.copies[0].wanted && first < tile.columns; first += kLeastBand) {
    const int height = std::min(kLeastBand, tile.columns - first);
    const float* values = transposed + first * kTransposedPitch;
    EncodePiece(copies[0], {values, kTransposedPitch, height, tile.column + first, tile.row},
                prefetcher, statistics[0]);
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
  ForEach(call.pool, workers, TileCount(a.x, kTileColumns), [&](int64_t index, int worker) {
    EncodeTile(a.x, s, copies, index, scratch + worker * kScratchFloats, found + 2 * worker);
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
