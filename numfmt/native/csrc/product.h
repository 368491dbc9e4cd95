// A product's operands. numfmt/native/panels.py describes the weight's layout.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "runtime/call.h"
#include "simd/simd.h"

constexpr int kPanel = 2 * kLanes;  // columns
constexpr int kStep = 16;           // inputs; a block of weights is a whole number of steps
// A longer group of activations would cost each of them more of its 16 bits.
constexpr int kMostRoundedSteps = 4;
// A tile that decodes its own weights needs registers for that, beside its sums.
constexpr int kFusedRows = kLanes == 16 ? kMostRows : 4;

enum class Decoder : int32_t {
  kIntegers,
  kByteTable,
  kFloatTable,
  kFloats,
  kTable,
  kBf16,
  kFp16,
  kFp32,
  kFixed,
  kTiered
};
// How the terms of each block lie in `scale`. See numfmt/native/panels.py.
enum class ScaleType : int32_t {
  kNone,
  kE4m3,
  kE8m0,
  kBf16,
  kFp16,
  kFp32,
  kNested,
  kNestedWithOffsets,
  kNestedNibblesWithOffsets,
  kFp16WithOffsets,
  kFp32WithOffsets
};

constexpr bool HasOffsets(ScaleType type) { return type >= ScaleType::kNestedWithOffsets; }

struct Operands {
  Array x, x_scale, planes[3], scale, zero, column_scale, table, positions, values, starts, norms,
      out;
};

struct Settings {
  Decoder decoder;
  int32_t bits, exponent_bits;
  int32_t offset, largest;  // of integer weights: the zero point where none is stored, and the top
  ScaleType scale_type;
  int32_t steps, block_steps, x_block_steps;
  float factor;           // of the whole product
  int32_t nested_blocks;  // of a super-block; a power of two
};

// What an instruction multiplies: float32, or two bf16, two int16 or four int8 in a lane.
// kSplitPairs is kPairs with each int16 split into a high and a low byte. It takes as many
// multiplications and more sums, but the weights stay bytes, which pays for one or two rows.
enum class Form { kFloats, kBf16, kPairs, kSplitPairs, kQuads };

struct Product : Operands, Settings {
  int group_steps;  // a group shares a weight's scale and an activation's
};

// These throw BadOperand unless each array has the type and the size that the settings call for.
void CheckOperands(const Product&);
void CheckWeight(const Product&);

inline bool HasIntegerWeights(const Settings& s) { return s.decoder <= Decoder::kByteTable; }

constexpr int kTiers = 5, kTierUnitBytes = 16, kTierUnitFields = 64;  // see numfmt/native/tiers.py

struct Panel {
  const uint8_t* planes[3];
  int64_t strides[3];  // between a plane's streams
  const uint8_t *scale, *zero, *table;
  mutable const uint8_t* later;  // the next of the ranks that go on past the first tier
};

// The tiered code still needs ExpandTiers.
inline Panel PanelAt(const Product& p, int64_t index) {
  const auto row = [&](const Array& array) { return array.size() ? array.row(index) : nullptr; };
  Panel panel{{}, {}, row(p.scale), row(p.zero), p.table.as<uint8_t>(), nullptr};
  __builtin_prefetch(row(p.column_scale));
  for (int i = 0; i < (p.decoder == Decoder::kTiered ? 1 : 3); ++i) {
    panel.planes[i] = row(p.planes[i]);
    panel.strides[i] = p.planes[i].shape[2] * p.planes[i].row_bytes();
  }
  return panel;
}

// A zero point times a sum of activations must come off in integers: both sides are large, and in
// float32 their difference would lose the small inputs. These two pairs have that as their dot.
INLINE uint32_t SumPair(int32_t sum) { return (sum & 127) | uint32_t(sum >> 7) << 16; }
INLINE I16 MinusZeroPair(I32 zero) { return I16(U32(-zero & 0xFFFF) | U32(-zero) << 23); }

// A group of activations is `scale` times integers, whose SumPair is `sum`.
struct Terms {
  float scale;
  uint32_t sum;
  float total;  // the same sum, which a block's offset multiplies
};

INLINE Terms TermsOf(float scale, int32_t sum) { return {scale, SumPair(sum), float(sum)}; }

// Up to kMostRows rows of packed activations: `[steps][rows][words]` and `[groups][rows]`.
struct Tile {
  const uint32_t* words;
  const Terms* terms;
};

// What 16 bits left out of a group, as 16 bits more.
struct Remainder {
  int step;
  Terms terms;
  uint32_t words[kMostRoundedSteps * kStep / 2];
};

// Decoded weights, `[steps][words][2]`, with a scale and a zero point for each group.
struct Slab {
  static constexpr int kVectors = 16384 / kVectorBytes;  // half of the smallest L1 cache
  U32 words[kVectors];
  F32 scale[kVectors / 8][2];
  I16 minus_zero[kVectors / 8][2];
  F32 offset[kVectors / 8][2];
  bool has_offsets;
  int steps, group_steps;
};

constexpr int WordsPerStep(Form form) {
  return form == Form::kFloats ? 16 : form == Form::kQuads ? 4 : 8;
}

constexpr int SlabSteps(Form form) { return Slab::kVectors / 2 / WordsPerStep(form); }

// Tiles have 1, 2, 4 or kMostRows rows. Sums are added to `total`, which is `[rows][2]`.
struct Kernels {
  void (*fused[4])(const Product&, const Panel&, Tile, int first, int last, F32* total);
  void (*unpack)(const Product&, const Panel&, int first, Slab&);
  std::array<void (*)(const Slab&, Tile, F32* total), 4> unpacked;
};

Kernels FloatKernels(const Settings&, Form);
Kernels IntegerKernels(const Settings&, Form);

// Enough further bits for each input of a row to keep 16 of its own.
struct Refinement {
  std::vector<uint32_t> words;  // with `terms`, a tile of one row: 16 more bits for every group
  std::vector<Terms> terms;
  std::vector<Remainder> deeper;  // for the groups whose least inputs need still more
};

// What a row's 16-bit integers leave out.
struct Rounding {
  std::vector<Remainder> of_outliers;  // every output adds these
  float noise = 0;                     // the root mean square of what is still left out
  const Terms* terms = nullptr;        // of the row's groups, `height` apart
  int height = 0;

  // Few rows need it, so it is made on first use, by whichever thread comes first.
  const Refinement& Refined(const Product&, Form, int64_t row) const;

 private:
  mutable std::once_flag once_;
  mutable Refinement refinement_;
};

// Writes row `row` of x into a tile of `height` rows. `scratch` has room for a row of floats.
void PackRow(const Product&, Form, int64_t row, int height, uint32_t* words, Terms* terms,
             Rounding& rounding, float* scratch);

// Fields `first` and on of a tier, one to a byte. See numfmt/native/tiers.py.
INLINE U8 TierFields(const uint8_t* tier, int first) {
  static constexpr uint32_t kShifts[] = {0, 0, 0, 0, 2, 2, 2, 2, 4, 4, 4, 4, 6, 6, 6, 6};
  return U8(U32(Repeated(tier + first / 64 * 16)) >> Load<U32>(kShifts + first % 64 / 4)) & 3;
}

// Points `panel` at its first tier, and decodes the later ones into `ranks`. Both buffers have
// RankBytes.
int64_t RankBytes(const Product&);
void ExpandTiers(const Product&, int64_t index, Panel& panel, uint8_t* ranks, uint8_t* scratch);
