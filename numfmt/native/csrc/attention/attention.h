// Attention with grouped queries, in float32, on keys and values that are decoded tile by tile.
#pragma once

#include "attention/channels.h"

namespace sdpa {

// The score of a key that a query does not see, as in jax.nn.dot_product_attention.
constexpr float kMasked = -0.7f * 0x1.fffffep127f;

struct Sequence {
  int32_t offset;  // the position of the first query
  int32_t queries, keys;
};

// Which keys a query sees, and what is done to their scores.
struct Scoring {
  int32_t left, right;  // how far before and after its own position
  float cap;            // the size of a tanh, or zero for none
};

struct Attention {
  Array queries, out;  // [batch, length, heads, width]; they may be the same memory
  const Packed &keys, &values;
  const Sequence* sequences;
  Scoring scoring;
  Array bias{}, mask{};  // empty, or they broadcast to [batch, heads, length, capacity]
  float* log_sums = nullptr;
  const Channels* centres = nullptr;

  int64_t length() const { return out.shape[1]; }
  int64_t width() const { return out.shape[3]; }
  int64_t shared() const { return out.shape[2] / keys.groups(); }
  int64_t rows() const { return length() * shared(); }
};

// The result does not depend on the number of threads.
void Attend(const Attention& a, Pool& pool);

// It takes one of these two forms, by the number of queries that share a head of keys.
void AttendWithFewRows(const Attention& a, Pool& pool);
void AttendWithManyRows(const Attention& a, Pool& pool);

// The queries that share a head of keys. Its rows go through the heads at each position in turn.
class Group {
 public:
  Group(const Attention& a, int64_t number)
      : batch(number / a.keys.groups()), head(number % a.keys.groups()), a_(a) {}

  struct Span {
    int64_t first, end;
  };
  // The keys that a row sees, but for the mask; and those that any of several rows sees.
  Span Visible(int64_t row) const;
  Span Visible(int64_t first_row, int64_t end_row) const;

  const float* Query(int64_t row) const { return a_.queries.as<float>() + Index(row) * a_.width(); }

  // Applies the bias and the mask to a row's scores, which are `stride` apart.
  void Adjust(int64_t row, int64_t first, int64_t count, float* scores, int64_t stride) const;

  // Writes a row's result, from the sums of its weights and of its weighted values. `tile` is
  // scratch for the values.
  void Finish(int64_t row, float top, float sum, const float* mixed, float* tile);

  const int64_t batch, head;

 private:
  int64_t Head(int64_t row) const { return head * a_.shared() + row % a_.shared(); }
  int64_t Index(int64_t row) const {
    return (batch * a_.length() + row / a_.shared()) * a_.out.shape[2] + Head(row);
  }

  const Attention& a_;
  const float* mean_ = nullptr;  // of all the values, once a row has needed it
};

// For x <= 0, to about one unit in the last place.
INLINE F32 Exp(F32 x) {
  constexpr float kWhole = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  const F32 shifted = Pinned(x * 1.44269504f + kWhole), power = shifted - kWhole;
  const F32 rest = x - power * 0.693359375f + power * 2.12194440e-4f;
  F32 series = Splat<F32>(1.f / 5040);
  UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * rest + term;
  }
  return x < -87.f ? F32{} : series * F32(U32(shifted) << 23);
}

// cap * tanh(score / cap) for each of `count` scores, which fill whole vectors.
void SoftCap(float* scores, int64_t count, float cap);

// Calls body(size) with `count` as a constant, which is from 1 to Most.
template <int Most, class Body>
INLINE void WithConstant(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return WithConstant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>());
}

}  // namespace sdpa
