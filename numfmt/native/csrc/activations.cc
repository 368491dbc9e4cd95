// Activations, packed for each form of the product.
#include "product.h"
#include "rows.h"

namespace {

// A group with a value this many binades over its row's geometric mean gets 15 more bits.
constexpr int kOutlierBinades = 6;
constexpr int32_t kLeastNormal = 1 << 23;

int32_t OutlierBits(const float* x, int count) {
  I32 exponents = {}, nonzero = {};
  for (int i = 0; i < count; i += kLanes) {
    const I32 exponent = Load<I32>(x + i) >> 23 & 255;
    exponents += exponent, nonzero -= exponent != 0;
  }
  const float mean = Sum(ToFloat(exponents)) / std::max(Sum(nonzero), 1);
  return std::min(mean + 0.5f + kOutlierBinades, 255.f) * (1 << 23);
}

int32_t LargestBits(const float* x, int count) {
  I32 largest = {};
  for (int i = 0; i < count; i += kLanes) largest = Max(largest, Load<I32>(x + i) & kMagnitude);
  return Largest(largest);
}

// Of the values that are not zero.
int32_t SmallestBits(const float* x, int count) {
  I32 smallest = Splat<I32>(kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const I32 magnitude = Load<I32>(x + i) & kMagnitude;
    smallest = magnitude != 0 ? Min(smallest, magnitude) : smallest;
  }
  return -Largest(-smallest);
}

// Zero if a value is not finite, since more bits would then change nothing.
float RootMeanSquare(const float* x, int count) {
  const int32_t bits = LargestBits(x, count);
  if (bits < kLeastNormal || bits >= kInfinity) return 0;
  const float largest = Load<float>(&bits), inverse = 1 / largest;  // keeps the squares in range
  F32 squares = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i) * inverse;
    squares += value * value;
  }
  return largest * std::sqrt(Sum(squares) / count);
}

bool AreMultiples(const float* x, int count, float power) {
  I32 differ = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 multiple = Load<F32>(x + i) * (1 / power);
    differ -= multiple != ToFloat(Round(multiple));
  }
  return !Sum(differ);
}

// Rounds a group to int16, and leaves in `x` what that missed. Steps are `stride` words apart.
Terms ToPairs(float* x, int count, int32_t largest, uint32_t* words, int stride) {
  const bool finite = largest < kInfinity;
  float scale = std::max(Load<float>(&largest) * (1.f / INT16_MAX), 0x1p-126f);
  // Values with few bits, such as whole numbers, lose nothing to a power of two.
  if (finite && !(largest & 255)) {
    const int32_t power = (Load<int32_t>(&scale) + 0x7FFFFF) & kInfinity;
    if (AreMultiples(x, count, Load<float>(&power))) scale = Load<float>(&power);
  }
  const float inverse = 1 / scale;
  I32 sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i);
    // With infinity as the scale, only the signs of the infinite values matter.
    const I32 whole = finite ? Round(value * inverse) : (value == -INFINITY) - (value == INFINITY);
    StoreWords(words + i / kStep * stride + i % kStep / 2, whole & 0xFFFF);
    Store(x + i, value - ToFloat(whole) * scale);
    sum += whole;
  }
  return TermsOf(scale, Sum(sum));
}

// Leaves in `x` what ToPairs left there when it chose this scale.
void TakeOff(float* x, int count, float scale) {
  const float inverse = 1 / scale;
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i);
    Store(x + i, value - ToFloat(Round(value * inverse)) * scale);
  }
}

Remainder ToRemainder(float* x, int count, int32_t largest, int step) {
  Remainder rest;
  rest.step = step;
  rest.terms = ToPairs(x, count, largest, rest.words, WordsPerStep(Form::kPairs));
  return rest;
}

int GroupLength(const Product& p, int step) {
  return std::min(p.group_steps, p.steps - step) * kStep;
}

// Rounds each group of a row to int16, for a tile of `height` rows, and gives those that hold an
// outlier their remainders. What is still left out stays in `x`, and its size is the result.
float RoundRow(const Product& p, float* x, uint32_t* words, Terms* terms, int height,
               std::vector<Remainder>& remainders) {
  const int stride = height * WordsPerStep(Form::kPairs), inputs = p.steps * kStep;
  const int32_t outlier = OutlierBits(x, inputs);
  for (int step = 0; step < p.steps; step += p.group_steps, terms += height) {
    float* group = x + step * kStep;
    const int count = GroupLength(p, step);
    int32_t largest = LargestBits(group, count);
    *terms = ToPairs(group, count, largest, words + int64_t(step) * stride, stride);
    while (largest > outlier && largest < kInfinity && (largest = LargestBits(group, count))) {
      remainders.push_back(ToRemainder(group, count, largest, step));
    }
  }
  return RootMeanSquare(x, inputs);
}

// For values that came as int8, with their scales.
Terms ToIntegers(Form form, float* x, int count, float scale, uint32_t* words, int stride) {
  I32 sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i);
    uint32_t* step = words + i / kStep * stride;
    if (form == Form::kPairs) {
      StoreWords(step + i % kStep / 2, Round(value) & 0xFFFF);
    } else {  // a lane of weights holds its inputs in the order 0, 2, 1, 3
      const F32 crossed = Swapped<3>(value, std::make_index_sequence<kLanes>());
      const I32 middle = I32(Repeated("\0\0\0\0\1\1\1\1\1\1\1\1\0\0\0\0"));
      StoreBytes(step + i % kStep / 4, Round(middle ? crossed : value) & 0xFF);
    }
    sum += Round(value);
  }
  return TermsOf(scale, Sum(sum));
}

float GivenScale(const Product& p, int64_t row, int step) {
  const int64_t block = std::min<int64_t>(step / p.x_block_steps, p.x_scale.columns() - 1);
  return p.x_scale.as<float>()[row * p.x_scale.columns() + block];
}

}  // namespace

void PackRow(const Product& p, Form form, int64_t row, int height, uint32_t* words, Terms* terms,
             Rounding& rounding, float* scratch) {
  const int stride = height * WordsPerStep(form), inputs = p.steps * kStep;
  const bool given = p.x.item_bytes == 1;
  const Row x(p.x, row);
  if (form == Form::kFloats || form == Form::kBf16) {
    for (int i = 0; i < inputs; i += kLanes) {
      F32 value = x.Load(i);
      if (given) value *= GivenScale(p, row, i / kStep);
      uint32_t* step = words + int64_t(i / kStep) * stride;
      form == Form::kFloats ? Store(step + i % kStep, value)
                            : StoreWords(step + i % kStep / 2, I32(U32(value) >> 16));
    }
    return;
  }
  for (int i = 0; i < inputs; i += kLanes) Store(scratch + i, x.Load(i));
  if (!given) {
    rounding.terms = terms, rounding.height = height;
    rounding.noise = RoundRow(p, scratch, words, terms, height, rounding.of_outliers);
    return;
  }
  for (int step = 0; step < p.steps; step += p.group_steps, terms += height) {
    *terms = ToIntegers(form, scratch + step * kStep, GroupLength(p, step),
                        GivenScale(p, row, step), words + int64_t(step) * stride, stride);
  }
}

const Refinement& Rounding::Refined(const Product& p, int64_t row) const {
  std::call_once(once_, [&] {
    const Row x(p.x, row);
    const int stride = WordsPerStep(Form::kPairs);
    refinement_.words.resize(p.steps * stride);
    refinement_.terms.resize(Ceil(p.steps, p.group_steps));
    auto added = of_outliers.begin();
    for (int step = 0, index = 0; step < p.steps; step += p.group_steps, ++index) {
      float group[kMostRoundedSteps * kStep];
      const int count = GroupLength(p, step);
      for (int i = 0; i < count; i += kLanes) Store(group + i, x.Load(step * kStep + i));
      // A value's 16th bit is 2^-15 of its leading one.
      const int32_t enough = std::max(SmallestBits(group, count) - (15 << 23), kLeastNormal);
      float scale = terms[index * height].scale;
      TakeOff(group, count, scale);
      for (; added != of_outliers.end() && added->step == step; ++added) {
        TakeOff(group, count, scale = added->terms.scale);
      }
      const float most = 0.51f * scale;  // half a step, and the rounding of the quotient
      Terms& finer = refinement_.terms[index];
      finer =
          ToPairs(group, count, Load<int32_t>(&most), &refinement_.words[step * stride], stride);
      if (finer.scale / 2 <= Load<float>(&enough)) continue;
      for (int32_t largest; (largest = LargestBits(group, count)) > enough;) {
        refinement_.deeper.push_back(ToRemainder(group, count, largest, step));
      }
    }
  });
  return refinement_;
}
