// Activations, packed for each form of the product.
#include "product.h"
#include "rows.h"

namespace {

// A group with a value this many binades over its row's geometric mean gets 15 more bits.
constexpr int kOutlierBinades = 6;
constexpr int32_t kLeastNormal = 1 << 23;
// The largest int16 that is 256 times a signed byte, plus another.
constexpr float kLargestWhole = 127 * 256 + 127;

int32_t OutlierBits(const float* x, int count) {
  I32 exponents = {}, nonzero = {};
  for (int i = 0; i < count; i += kLanes) {
    const I32 exponent = Load<I32>(x + i) >> 23 & 255;
    exponents += exponent, nonzero -= exponent != 0;
  }
  const float mean = Sum(ToFloat(exponents)) / std::max(Sum(nonzero), 1);
  return std::min(mean + 0.5f + kOutlierBinades, 255.f) * (1 << 23);
}

INLINE I32 LargestInLanes(const float* x, int count) {
  I32 largest = {};
  for (int i = 0; i < count; i += kLanes) largest = Max(largest, Load<I32>(x + i) & kMagnitude);
  return largest;
}

int32_t LargestBits(const float* x, int count) { return Largest(LargestInLanes(x, count)); }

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

// Writes the low bytes of a vector of inputs. A lane of weights holds its own in the order 0, 2,
// 1, 3.
INLINE void StoreQuads(uint32_t* words, I32 whole) {
  const I32 crossed = Swapped<3>(whole, std::make_index_sequence<kLanes>());
  const I32 middle = I32(Repeated("\0\0\0\0\1\1\1\1\1\1\1\1\0\0\0\0"));
  StoreBytes(words, (middle ? crossed : whole) & 0xFF);
}

// Where a group's integers go. Its steps are `stride` words apart.
struct Destination {
  Form form;
  uint32_t* words;
  int stride;

  Destination At(int64_t step) const { return {form, words + step * stride, stride}; }

  INLINE void Store(unsigned input, I32 whole) const {
    uint32_t* step = words + input / kStep * stride;
    const int place = input % kStep;
    if (form == Form::kPairs) return StoreWords(step + place / 2, whole & 0xFFFF);
    if (form == Form::kQuads) return StoreQuads(step + place / 4, whole);
    StoreQuads(step + place / 4, (whole + 128) >> 8);
    StoreQuads(step + (kStep + place) / 4, whole);
  }
};

// The scale that takes a group's largest value to the largest integer.
template <class T>
INLINE T ScaleFor(T largest) {
  return Max(largest * (1 / kLargestWhole), Splat<T>(0x1p-126f));
}

// Values with few bits, such as whole numbers, lose nothing to a power of two.
float ExactScaleOr(float scale, const float* x, int count) {
  const int32_t power = (Load<int32_t>(&scale) + 0x7FFFFF) & kInfinity;
  return AreMultiples(x, count, Load<float>(&power)) ? Load<float>(&power) : scale;
}

// Rounds a finite group to int16, and leaves in `x` what that missed. Each lane of the result is a
// part of the integers' sum.
INLINE I32 RoundGroup(float* x, int count, float scale, float inverse, Destination to) {
  I32 sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i);
    const I32 whole = Round(value * inverse);
    to.Store(i, whole);
    Store(x + i, value - ToFloat(whole) * scale);
    sum += whole;
  }
  return sum;
}

// With infinity or NaN as the scale, only the signs of the infinite values matter.
Terms ToSigns(float* x, int count, float scale, Destination to) {
  I32 sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i);
    const I32 sign = (value == -INFINITY) - (value == INFINITY);
    to.Store(i, sign);
    Store(x + i, Splat<F32>(NAN));
    sum += sign;
  }
  return TermsOf(scale, Sum(sum));
}

// Rounds any group, whose largest magnitude has these bits.
Terms ToPairs(float* x, int count, int32_t largest, Destination to) {
  if (largest >= kInfinity) return ToSigns(x, count, Load<float>(&largest), to);
  float scale = ScaleFor(Load<float>(&largest));
  if (!(largest & 255)) scale = ExactScaleOr(scale, x, count);
  return TermsOf(scale, Sum(RoundGroup(x, count, scale, 1 / scale, to)));
}

// Leaves in `x` what ToPairs left there when it chose this scale.
void TakeOff(float* x, int count, float scale) {
  const float inverse = 1 / scale;
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = Load<F32>(x + i);
    Store(x + i, value - ToFloat(Round(value * inverse)) * scale);
  }
}

Remainder ToRemainder(Form form, float* x, int count, int32_t largest, int step) {
  Remainder rest;
  rest.step = step;
  rest.terms = ToPairs(x, count, largest, {form, rest.words, WordsPerStep(form)});
  return rest;
}

int GroupLength(const Product& p, int step) {
  return std::min(p.group_steps, p.steps - step) * kStep;
}

// Rounds one group of a row, and gives it remainders if it holds an outlier.
Terms RoundWithRemainders(const Product& p, float* row, int step, int32_t outlier, Destination to,
                          std::vector<Remainder>& remainders) {
  float* group = row + step * kStep;
  const int count = GroupLength(p, step);
  int32_t largest = LargestBits(group, count);
  const Terms terms = ToPairs(group, count, largest, to.At(step));
  while (largest > outlier && largest < kInfinity && (largest = LargestBits(group, count))) {
    remainders.push_back(ToRemainder(to.form, group, count, largest, step));
  }
  return terms;
}

// Rounds each group of a row to int16, for a tile of `height` rows. What is left out stays in `x`,
// and its size is the result. A vector's worth of groups share their sums across lanes and their
// division, which would otherwise take longer than the rounding.
float RoundRow(const Product& p, float* x, Destination to, Terms* terms, int height,
               std::vector<Remainder>& remainders) {
  const int inputs = p.steps * kStep, group_steps = p.group_steps;
  const int32_t outlier = OutlierBits(x, inputs);
  for (int first = 0; first < p.steps; first += kLanes * group_steps) {
    const int groups = std::min<int>(kLanes, Ceil(p.steps - first, group_steps));
    I32 parts[kLanes];
    for (int g = 0; g < kLanes; ++g) {
      const int step = first + g * group_steps;
      parts[g] = g < groups ? LargestInLanes(x + step * kStep, GroupLength(p, step)) : I32{};
    }
    const I32 largest = FoldEach(parts, [](I32 a, I32 b) { return Max(a, b); });
    const I32 is_plain = (largest <= outlier) & (largest < kInfinity) & ((largest & 255) != 0);
    const F32 scale = ScaleFor(F32(largest)), inverse = 1 / scale;
    for (int g = 0; g < groups; ++g) {
      const int step = first + g * group_steps;
      if (!is_plain[g]) continue;
      parts[g] =
          RoundGroup(x + step * kStep, GroupLength(p, step), scale[g], inverse[g], to.At(step));
    }
    const I32 sums = FoldEach(parts, [](I32 a, I32 b) { return I32(U32(a) + U32(b)); });
    for (int g = 0; g < groups; ++g, terms += height) {
      const int step = first + g * group_steps;
      *terms = is_plain[g] ? TermsOf(scale[g], sums[g])
                           : RoundWithRemainders(p, x, step, outlier, to, remainders);
    }
  }
  return RootMeanSquare(x, inputs);
}

// For values that came as int8, with their scales.
Terms ToIntegers(const float* x, int count, float scale, Destination to) {
  I32 sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const I32 whole = Round(Load<F32>(x + i));
    to.Store(i, whole);
    sum += whole;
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
  // Other cores may hold these lines from the last product, and stores would wait for each in turn.
  for (int64_t step = 0; step < p.steps; ++step) __builtin_prefetch(words + step * stride, 1);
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
  const Destination to{form, words, stride};
  if (!given) {
    rounding.terms = terms, rounding.height = height;
    rounding.noise = RoundRow(p, scratch, to, terms, height, rounding.of_outliers);
    return;
  }
  for (int step = 0; step < p.steps; step += p.group_steps, terms += height) {
    const float scale = GivenScale(p, row, step);
    *terms = ToIntegers(scratch + step * kStep, GroupLength(p, step), scale, to.At(step));
  }
}

const Refinement& Rounding::Refined(const Product& p, Form form, int64_t row) const {
  std::call_once(once_, [&] {
    const Row x(p.x, row);
    const int stride = WordsPerStep(form);
    refinement_.words.resize(p.steps * stride);
    const Destination to{form, refinement_.words.data(), stride};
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
      finer = ToPairs(group, count, Load<int32_t>(&most), to.At(step));
      if (finer.scale / 2 <= Load<float>(&enough)) continue;
      for (int32_t largest; (largest = LargestBits(group, count)) > enough;) {
        refinement_.deeper.push_back(ToRemainder(form, group, count, largest, step));
      }
    }
  });
  return refinement_;
}
