// `quantize` by the absmax and ceil rules. It gives the very bits of quant/scales.py and
// quant/elements.py, so each operation here is one of theirs.
#include "elements.h"
#include "rows.h"
#include "runtime/threads.h"

namespace {

constexpr int64_t kBatch = 1024;  // values, which stay in L1 between their scales and their codes
constexpr int64_t kTaskValues = 64 * kBatch;

struct Encoding {
  Element element;
  int32_t block, stochastic, has_zero, zero;
  int32_t nan, negative_nan;  // the codes in a block that is not finite
  int32_t scale_mantissa_bits, scale_lowest_exponent, scale_nan, levels_exponent;
  int32_t scales_round_up;
  float least_e8m0_extent;  // the largest that the least E8M0 scale holds
  int32_t steps[255];  // of a table: the least value of each code but the first, ordered as int32
};

// What differs between the tensors of a stack.
struct Bounds {
  float tensor_scale, divisor;
  int32_t least_code, largest_code;
  uint32_t seed[2];
};

struct Operands {
  Array x, bounds, codes, scales, zeros;
};

void CheckOperands(const Operands& a, const Encoding& e) {
  Require(a.x.IsFloat32OrBf16() && a.x.size(), "the values to quantize");
  Require(e.block > 0 && (e.block % 16 == 0 || e.block >= a.x.columns()), "a scheme's block");
  Require(e.element.bits >= 1 && e.element.bits <= 8, "a scheme's elements");
  const int64_t rows = a.x.rows(), blocks = Ceil(a.x.columns(), e.block);
  const int64_t tensors = a.bounds.rows();
  Require(a.bounds.type == Type::kU32 && a.bounds.row_bytes() == sizeof(Bounds) && tensors &&
              rows % tensors == 0,
          "the bounds of the scales");
  Require(a.codes.Holds(Type::kU8, rows * a.codes.columns()) &&
              a.codes.columns() == Ceil(a.x.columns(), e.element.bits == 4 ? 2 : 1),
          "the codes");
  const int64_t scale_bytes = e.scale_mantissa_bits <= 3 ? 1 : e.scale_mantissa_bits <= 10 ? 2 : 4;
  Require(
      a.scales.item_bytes == scale_bytes && a.scales.rows() == rows && a.scales.columns() == blocks,
      "the scales");
  Require(
      !a.zeros.size() || (a.zeros.Holds(Type::kU8, rows * blocks) && a.zeros.columns() == blocks),
      "the zero points");
}

struct AmaxOperands {
  Array x, out;
};

// Each has an entry for each block. Before encoding, the last three get one for each 16 values.
struct Blocks {
  int32_t *above, *below, *code, *zero;
  float *step, *most;
};

// Returns whether every block is finite.
bool ChooseScales(const Encoding& e, Bounds bounds, bool symmetric, int count, Blocks b) {
  const int shift = 23 - e.scale_mantissa_bits, lowest = e.scale_lowest_exponent;
  const int32_t rebias = (lowest - 1) << 23, magic = (lowest + shift) << 23;
  I32 spoiled = {};
  for (int i = 0; i < count; i += kLanes) {
    const I32 above = Load<I32>(b.above + i), below = symmetric ? I32{} : Load<I32>(b.below + i);
    const I32 finite = Max(above, below) < kInfinity;
    const F32 both = symmetric ? F32(above) : Pinned(F32(above) / 2) + Pinned(F32(below) / 2);
    const F32 extent = finite ? both : F32{};
    I32 code;
    if (shift == 23 && e.scales_round_up) {  // E8M0, whose quotient may have flushed
      const I32 ideal = Max(I32(extent / bounds.divisor), Splat<I32>(1 << 23));
      code = extent > e.least_e8m0_extent ? (ideal + 0x7FFFFF) >> 23 : 0;
    } else if (shift == 23) {  // E8M0, by the floor rule
      code = Max((I32(extent) >> 23) - e.levels_exponent, I32{});
    } else {
      code = I32(e.has_zero ? (I32(extent) == 0 ? 1 : extent / bounds.divisor)
                            : extent / bounds.divisor);
      if (shift && e.scales_round_up) {
        code = RoundedByCarry(code, ~U32{}, e.scale_mantissa_bits, lowest);
      } else if (shift) {
        const I32 normal = (code - rebias + (1 << (shift - 1)) - 1 + (code >> shift & 1)) >> shift;
        code = code < lowest << 23 && lowest > 1 ? I32(F32(code) + Load<float>(&magic)) - magic
                                                 : normal;
      }
    }
    code = Min(Max(code, Splat<I32>(bounds.least_code)), Splat<I32>(bounds.largest_code));
    F32 step = F32((code << shift) + rebias);
    if (lowest > 1)
      step = code < 1 << (23 - shift) ? F32(code + magic) - Load<float>(&magic) : step;
    step *= bounds.tensor_scale;
    I32 zero = Splat<I32>(e.zero);
    F32 most = Splat<F32>(512.f);
    if (!symmetric) {
      const F32 steps_below = F32(below) / step;
      zero = steps_below == steps_below ? Min(Round(Min(steps_below, most)) + e.element.least,
                                              Splat<I32>(e.element.largest))
                                        : 0;
      // Its grid may run past float32 on one side.
      most = ToFloat(__builtin_convertvector(Min(0x1.fffff6p127f / step, most), I32));
    }
    spoiled |= ~finite;
    Store(b.zero + i, zero);
    Store(b.most + i, most);
    Store(b.code + i, finite ? code : e.scale_nan);
    // E8M0 is applied as its reciprocal.
    Store(b.step + i, shift == 23 ? F32((254 - code) << 23) : step);
  }
  return !Sum(spoiled);
}

// A byte for each value, four vectors at a time. Meanwhile it fetches as much from `ahead`.
template <Kind kind, bool stochastic, bool reciprocal>
void Encode(const Encoding& encoding, Blocks b, const float* x, int64_t length, RandomWords random,
            uint8_t* codes, uintptr_t ahead, int item_bytes) {
  const Element e = encoding.element;
  for (int64_t at = 0; at < length; at += 4 * kLanes) {
    I32 code[4] = {};
    UNROLLED for (int i = 0; i < 4; ++i) {
      if (i * kLanes % 16 == 0)
        __builtin_prefetch(reinterpret_cast<const void*>(ahead += 16 * item_bytes));
      const int64_t run = (at >> 4) + i * kLanes / 16;
      const F32 given = Load<F32>(x + at + i * kLanes);
      const I32 value = I32(reciprocal ? given * b.step[run] : given / b.step[run]);
      if constexpr (kind == Kind::kFloat) {
        code[i] = WithSign(e, FloatCode<stochastic>(e, value & kMagnitude, random), value);
      } else if constexpr (kind == Kind::kInteger) {
        code[i] = IntegerCode(e, Whole<stochastic>(value, b.most[run], random) + b.zero[run]);
      } else {
        const I32 negative = value >> 31, ordered = ((value & kMagnitude) ^ negative) - negative;
        for (int j = 0; j < (1 << e.bits) - 1; ++j) code[i] -= ordered >= encoding.steps[j];
      }
    }
    Store(codes + at, Narrowed(code));
  }
}

template <bool reciprocal>
auto EncoderOf(const Encoding& e) {
  if (e.element.kind == Kind::kTable) return Encode<Kind::kTable, false, reciprocal>;
  if (e.element.kind == Kind::kFloat) {
    return e.stochastic ? Encode<Kind::kFloat, true, reciprocal>
                        : Encode<Kind::kFloat, false, reciprocal>;
  }
  return e.stochastic ? Encode<Kind::kInteger, true, reciprocal>
                      : Encode<Kind::kInteger, false, reciprocal>;
}

// Of `count` blocks, the largest of each one's bits, once they are masked and flipped.
void Maxima(const float* x, int64_t stride, int count, int32_t mask, int32_t flip, int32_t* out) {
  for (int first = 0; first < count; first += kLanes) {
    I32 largest[kLanes] = {};
    const auto take = [&](int j, int64_t i) {
      largest[j] = Max(largest[j], (Load<I32>(x + (first + j) * stride + i) & mask) ^ flip);
    };
    if (first + kLanes <= count) {
      for (int64_t i = 0; i < stride; i += kLanes) {
        UNROLLED for (int j = 0; j < kLanes; ++j) take(j, i);
      }
      Store(out + first, FoldEach(largest, [](I32 a, I32 b) { return Max(a, b); }));
      continue;
    }
    Store(out + first, I32{});
    for (int j = 0; first + j < count; ++j) {
      largest[0] = I32{};
      for (int64_t i = 0; i < stride; i += kLanes) take(0, j * stride + i);
      out[first + j] = Largest(largest[0]);
    }
  }
}

void Keep(const Array& to, int64_t row, int64_t first, const int32_t* from, int count,
          uint8_t* scratch) {
  const int64_t bytes = to.item_bytes;
  for (int i = 0; i < count; i += kLanes) {
    const I32 v = Load<I32>(from + i);
    uint8_t* at = scratch + i * bytes;
    bytes == 1 ? StoreBytes(at, v & 255) : bytes == 2 ? StoreWords(at, v) : Store(at, v);
  }
  std::memcpy(to.row(row) + first * bytes, scratch, count * bytes);
}

// Blocks `first` and on of a row. `widened`, `b` and `codes` are scratch.
void QuantizeBlocks(const Operands& a, const Encoding& e, int64_t row, int64_t first, int count,
                    float* widened, Blocks b, uint8_t* codes) {
  const int64_t stride = Ceil(e.block, 16) * 16, start = first * e.block;
  const int64_t length = std::min(count * stride, a.x.columns() - start),
                padded = Ceil(count * stride, 64) * 64;
  const bool symmetric = !a.zeros.size(), reciprocal = e.scale_mantissa_bits == 0;
  const uint8_t* stored = a.x.row(row) + start * a.x.item_bytes;
  const float* values = reinterpret_cast<const float*>(stored);
  if (a.x.item_bytes != 4 || length != padded) {
    const Row x(a.x.row(row) + start * a.x.item_bytes, length, a.x.item_bytes);
    for (int64_t i = 0; i < padded; i += kLanes) Store(widened + i, x.Load(i));
    values = widened;
  }
  Maxima(values, stride, count, symmetric ? kMagnitude : -1, 0, b.above);
  if (!symmetric) Maxima(values, stride, count, -1, ~kMagnitude, b.below);
  const int64_t tensor_rows = a.x.rows() / a.bounds.rows();
  const Bounds bounds = a.bounds.as<Bounds>()[row / tensor_rows];
  const bool finite = ChooseScales(e, bounds, symmetric, count, b);

  Keep(a.scales, row, first, b.code, count, codes);
  if (!symmetric) Keep(a.zeros, row, first, b.zero, count, codes);

  const int64_t runs = stride / 16;
  for (int64_t i = count - 1; runs > 1 && i >= 0; --i) {
    const float step = b.step[i], most = b.most[i];
    const int32_t zero = b.zero[i];
    for (int64_t j = i * runs; j < (i + 1) * runs; ++j)
      b.step[j] = step, b.most[j] = most, b.zero[j] = zero;
  }
  for (int64_t j = count * runs; j < padded / 16; ++j) b.step[j] = b.most[j] = 1, b.zero[j] = 0;
  const auto encode = reciprocal ? EncoderOf<true>(e) : EncoderOf<false>(e);
  const RandomWords random(bounds.seed, row % tensor_rows * a.x.columns() + start);
  encode(e, b, values, length, random, codes, uintptr_t(stored) + length * a.x.item_bytes,
         a.x.item_bytes);
  for (int64_t i = 0; !finite && i < length; ++i) {
    const bool negative = !reciprocal && std::signbit(values[i]) && !std::isnan(values[i]);
    if (b.code[i / stride] == e.scale_nan) codes[i] = negative ? e.negative_nan : e.nan;
  }

  const int per_byte = e.element.bits == 4 ? 2 : 1;
  std::memset(codes + length, 0, kVectorBytes);
  for (int64_t i = 0; per_byte == 2 && i < length; i += kVectorBytes)
    StoreNibbles(codes + i / 2, Load<U8>(codes + i));
  std::memcpy(a.codes.row(row) + start / per_byte, codes, Ceil(length, per_byte));
}

// Of `count` values, read in four streams. NaN is the largest.
int32_t LargestMagnitude(uint8_t* data, int64_t count, int64_t bytes) {
  const Row x(data, count, bytes);
  const int64_t quarter = count / (4 * kLanes) * kLanes;
  I32 largest = {};
  const auto scan = [&](auto load) {
    for (int64_t i = 0; i < quarter; i += kLanes) {
      UNROLLED for (int j = 0; j < 4; ++j) largest =
          Max(largest, I32(load(i + j * quarter)) & kMagnitude);
    }
  };
  if (bytes == 4) scan([&](int64_t i) { return Load<F32>(data + 4 * i); });
  if (bytes == 2) scan([&](int64_t i) { return LoadBf16(data + 2 * i); });
  for (int64_t i = 4 * quarter; i < count; i += kLanes)
    largest = Max(largest, I32(x.Load(i)) & kMagnitude);
  return Largest(largest);
}

}  // namespace

// For each of a stack of tensors, the largest magnitude in any block that is finite throughout.
void kernels::amax(const Call& call) {
  const AmaxOperands a = call.Arrays<AmaxOperands>();
  const Array &x = a.x, &out = a.out;
  const int64_t block = call.Settings<int32_t>();
  Require(x.IsFloat32OrBf16() && x.size() && block > 0, "the values to quantize");
  Require(out.type == Type::kF32 && out.size() && x.rows() % out.size() == 0, "the maxima");
  const int64_t rows = x.rows() / out.size();
  const int64_t height = Ceil(4 * kTaskValues, x.columns()), tasks = Ceil(rows, height);
  const Scratch<int32_t> found(out.size() * tasks);
  ForEach(call.pool, Workers(call.pool, x.size() / 4), out.size() * tasks, [&](int64_t index, int) {
    const int64_t task = out.size() * tasks - 1 - index;  // so that `quantize` starts in cache
    const int64_t first = task / tasks * rows + task % tasks * height;
    const int64_t count = std::min(height, rows - task % tasks * height);
    found[task] = LargestMagnitude(x.row(first), count * x.columns(), x.item_bytes);
    if (found[task] < kInfinity) return;
    found[task] = 0;
    for (int64_t row = first; row < first + count; ++row) {
      for (int64_t i = 0; i < x.columns(); i += block) {
        const int64_t length = std::min(block, x.columns() - i);
        const int32_t own = LargestMagnitude(x.row(row) + i * x.item_bytes, length, x.item_bytes);
        if (own < kInfinity) found[task] = std::max(found[task], own);
      }
    }
  });
  for (int64_t i = 0; i < out.size(); ++i) {
    out.as<int32_t>()[i] = *std::max_element(found + i * tasks, found + (i + 1) * tasks);
  }
}

// Codes take a byte each, or half of one if they have 4 bits.
void kernels::quantize(const Call& call) {
  const Operands a = call.Arrays<Operands>();
  const Encoding e = call.Settings<Encoding>();
  CheckOperands(a, e);
  const int64_t blocks = a.scales.columns(),
                together = std::clamp<int64_t>(kBatch / e.block, 1, blocks);
  const int64_t across = Ceil(blocks, together), batches = a.x.rows() * across;
  const int64_t room = Ceil(together * e.block, 64) * 64 + 64, each = Ceil(kTaskValues, room);
  const int workers = Workers(call.pool, a.x.size());
  const Scratch<float> values(workers * room);
  const int64_t entries = room / 16 + kLanes;
  const Scratch<int32_t> whole(workers * 4 * entries);
  const Scratch<float> real(workers * 2 * entries);
  const Scratch<uint8_t> codes(workers * room);
  ForEach(call.pool, workers, Ceil(batches, each), [&](int64_t task, int worker) {
    int32_t* w = whole + worker * 4 * entries;
    float* r = real + worker * 2 * entries;
    const Blocks b{w, w + entries, w + 2 * entries, w + 3 * entries, r, r + entries};
    for (int64_t batch = task * each; batch < std::min(batches, (task + 1) * each); ++batch) {
      const int64_t first = batch % across * together;
      QuantizeBlocks(a, e, batch / across, first, std::min(together, blocks - first),
                     values + worker * room, b, codes + worker * room);
    }
  });
}
