// Packs a few rows of a quantized matrix into the words that a dot takes, a row in each lane.
#pragma once

#include <type_traits>

#include "scaled_dots.h"
#include "scaled_operand.h"

constexpr int kLeastBlock = 16;   // values, which divides the length of every block
constexpr int kPanelWords = 256;  // along the summed axis

// Asks for a line to be brought into the L2 cache. It may lie past the end of the array.
INLINE void Prefetch(const void* array, int64_t byte) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + byte), 0,
                     2);
}

// Which scales multiply the values before the dot. The others multiply its sums.
enum class Folded { kNone, kBlocks, kAll };

// How both operands are cut and scaled. The lengths count values, and are powers of two.
struct Schedule {
  Folded folded;
  int step;    // over which no scale changes
  int run;     // that is summed before the scales that were not folded apply
  int offset;  // that makes the left operand's bytes unsigned
};

// The values that a panel holds from each row.
struct Span {
  int64_t first;
  int length;
};

template <int Width>
struct Panel {
  static constexpr int kMostRuns = 4 * kPanelWords / kLeastBlock;
  // Whole vectors are stored in order, so one that overhangs is overwritten or lands in the slack.
  alignas(64) uint32_t words[kPanelWords * Width + kLanes];
  alignas(64) float scales[kMostRuns * Width + kLanes];
};

// Packs `kLanes` rows from `first_row` on. The last row of the matrix stands for any beyond it.
template <class Dot>
class Packer {
 public:
  Packer(const ScaledOperand& operand, const Schedule& schedule, int64_t first_row, Span span)
      : operand_(operand), schedule_(schedule), span_(span) {
    for (int lane = 0; lane < kLanes; ++lane)
      rows_[lane] = std::min(first_row + lane, operand.rows() - 1);
    ReadScales();
  }

  // The factor of each run's sum goes to scales[run * width + lane].
  void PackScales(float* scales, int width) const {
    const F32 unit = Splat<F32>(operand_.element.unit);
    for (int at = 0; at < span_.length; at += schedule_.run, scales += width) {
      if (schedule_.folded == Folded::kNone) {
        Store(scales, block_scales_[StepOf(at)] * row_scales_ * unit);
      } else {
        Store(scales, schedule_.folded == Folded::kBlocks ? row_scales_ : Splat<F32>(1.f));
      }
    }
  }

  // Each word goes to words[index * width + lane].
  void PackWords(uint32_t* words, int width, uint8_t offset) const {
    if constexpr (std::is_same_v<typename Dot::Sum, F32>) {
      if (!operand_.element.is_whole()) return PackWith<FloatDecoder>(words, width, offset);
    }
    PackWith<WholeDecoder>(words, width, offset);
  }

 private:
  int StepOf(int at) const { return at >> __builtin_ctz(schedule_.step); }

  void ReadScales() {
    const float* block_scale = operand_.block_scale.as<float>();
    int64_t starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      row_scales_[lane] = operand_.row_scale.as<float>()[rows_[lane]];
      starts[lane] = rows_[lane] * operand_.block_scale.columns();
    }
    for (int at = 0; at < span_.length; at += schedule_.step) {
      const float* column = block_scale + (span_.first + at) / operand_.block;
      F32 scales = {};
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) scales[lane] = column[starts[lane]];
      block_scales_[StepOf(at)] = scales;
    }
  }

  // Lane i of bytes[j] gets four values of row i, from the span's value `at + 4 * j` on.
  void ReadSquare(const ByteReader& reader, int at, U32 (&bytes)[kLanes]) const {
    const int64_t first = span_.first + at;
    U32 square[kLanes];
    if (first + kVectorBytes <= operand_.depth) {
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = U32(reader.Full(operand_.codes.row(rows_[lane]), first));
      }
    } else {
      for (int lane = 0; lane < kLanes; ++lane)
        bytes[lane] = U32(reader.Last(operand_.codes.row(rows_[lane]), first));
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) square[lane] = bytes[lane];
    }
    Transpose(square);
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = square[lane];
  }

  // What multiplies the values at this place, in two factors that are each a normal number.
  INLINE std::pair<F32, F32> FoldedScale(int at) const {
    const F32 one = Splat<F32>(1.f), unit = Splat<F32>(operand_.element.unit);
    if (schedule_.folded == Folded::kNone) return {one, one};
    const F32 block = block_scales_[StepOf(at)];
    const F32 row = schedule_.folded == Folded::kAll ? row_scales_ : one;
    const I32 is_least_e8m0 = I32(block) == 0x00400000;  // 2^-127, which would be read as zero
    return {is_least_e8m0 ? unit * 0.5f : unit, (is_least_e8m0 ? one * 0x1p-126f : block) * row};
  }

  template <class Decoder>
  void PackWith(uint32_t* words, int width, uint8_t offset) const {
    const ByteReader reader(operand_);
    const Decoder decode(operand_.element);
    const void* const codes = operand_.codes.data;
    const int64_t row_bytes = operand_.codes.row_bytes();
    const auto emit = [&](auto word) {
      Store(words, word);
      words += width;
    };
    for (int at = 0; at < span_.length; at += kVectorBytes) {
      U32 square[kLanes];
      ReadSquare(reader, at, square);
      // The rows are too short for the processor to foresee, so the next rows' square is fetched.
      const int64_t ahead = (rows_[0] + kLanes) * row_bytes + reader.ByteOf(span_.first + at);
      for (int i = 0; i < kLanes && at + 4 * i < span_.length; ++i) {
        const U32 bytes = square[i];
        Prefetch(codes, ahead + i * row_bytes);
        if constexpr (std::is_same_v<Dot, QuadDot>) {
          emit(U8(bytes) + offset);
        } else if constexpr (std::is_same_v<Dot, PairDot>) {
          emit(I16(U16(bytes) << 8) >> 8);
          emit(I16(bytes) >> 8);
        } else {
          const std::pair<F32, F32> scale = FoldedScale(at + 4 * i);
          const auto value = [&](int j) { return decode(bytes, j) * scale.first * scale.second; };
          UNROLLED for (int j = 0; j < 4; j += Dot::kValues) {
            if constexpr (std::is_same_v<Dot, Bf16Dot>) {
              emit(U32(value(j)) >> 16 | (U32(value(j + 1)) & 0xFFFF0000));
            } else {
              emit(value(j));
            }
          }
        }
      }
    }
  }

  const ScaledOperand& operand_;
  const Schedule schedule_;
  const Span span_;
  int64_t rows_[kLanes];
  F32 row_scales_, block_scales_[Dot::kValues * kPanelWords / kLeastBlock];
};
