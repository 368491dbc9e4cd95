#include "attention/attention.h"

namespace sdpa {

namespace {

constexpr int kMostFewRows = kLanes;  // with more, rows fill the lanes of a vector

struct Operands {
  Array queries;
  Leaves keys, values;
  Array key_tables, value_tables, bias, mask, sequences, out, log_sums;
};

struct Settings {
  Storage keys, values;
  Scoring scoring;
};

bool BroadcastsToScores(const Array& x, const Attention& a) {
  const auto fits = [&](int axis, int64_t full) {
    return x.shape[axis] == 1 || x.shape[axis] == full;
  };
  return x.size() && a.out.shape[0] % x.shape[0] == 0 && fits(1, a.out.shape[2]) &&
         fits(2, a.length()) && fits(3, a.keys.capacity());
}

}  // namespace

Group::Span Group::Visible(int64_t row) const {
  const Sequence& sequence = a_.sequences[batch];
  const int64_t query = row / a_.shared(), position = query + sequence.offset;
  const int64_t keys = std::min<int64_t>(sequence.keys, a_.keys.capacity());
  const int64_t first = std::max<int64_t>(position - a_.scoring.left, 0);
  const int64_t end = std::min(position + a_.scoring.right + 1, keys);
  return query < sequence.queries && first < end ? Span{first, end} : Span{0, 0};
}

Group::Span Group::Visible(int64_t first_row, int64_t end_row) const {
  Span all = {0, 0};
  const int64_t shared = a_.shared();
  for (int64_t row = first_row / shared * shared; row < end_row; row += shared) {
    const Span own = Visible(row);
    if (own.end) all = {all.end ? all.first : own.first, own.end};
  }
  return all;
}

void Group::Adjust(int64_t row, int64_t first, int64_t count, float* scores, int64_t stride) const {
  const auto row_of = [&](const Array& x) {
    const int64_t own_batch = batch * x.shape[0] / a_.out.shape[0];
    const int64_t own_head = own_batch * x.shape[1] + Head(row) % x.shape[1];
    return x.row(own_head * x.shape[2] + row / a_.shared() % x.shape[2]);
  };
  if (a_.bias.size()) {
    const float* bias = reinterpret_cast<const float*>(row_of(a_.bias));
    const int64_t step = a_.bias.columns() > 1;
    for (int64_t i = 0; i < count; ++i) scores[i * stride] += bias[(first + i) * step];
  }
  if (a_.mask.size()) {
    const uint8_t* mask = row_of(a_.mask);
    const int64_t step = a_.mask.columns() > 1;
    for (int64_t i = 0; i < count; ++i) {
      const float either[] = {kMasked, scores[i * stride]};  // a branch would be hard to predict
      scores[i * stride] = either[mask[(first + i) * step] != 0];
    }
  }
}

void Group::Finish(int64_t row, float top, float sum, const float* mixed, float* tile) {
  const int64_t width = a_.width(), capacity = a_.values.capacity(), index = Index(row);
  float* out = a_.out.as<float>() + index * width;
  if (a_.log_sums) a_.log_sums[index] = sum == 0 ? top : top + __builtin_logf(sum);
  if (row / a_.shared() >= a_.sequences[batch].queries) return void(std::fill_n(out, width, 0.f));
  if (top > kMasked || sum != sum) {
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) Store(out + i, Load<F32>(mixed + i) / sum);
    for (; i < width; ++i) out[i] = mixed[i] / sum;
    return;
  }
  // As in JAX, a query that sees no key weighs all the values alike.
  if (mean_) return void(std::copy_n(mean_, width, out));
  std::fill_n(out, width, 0.f);
  for (int64_t first = 0; first < capacity; first += kKeys) {
    const int count = std::min<int64_t>(kKeys, capacity - first);
    const Packed::Rows values = a_.values.Read(batch, head, first, count, tile);
    for (int key = 0; key < count; ++key) {
      for (int64_t i = 0; i < width; ++i) out[i] += values.data[key * values.stride + i];
    }
  }
  for (int64_t i = 0; i < width; ++i) out[i] /= capacity;
  mean_ = out;
}

void SoftCap(float* scores, int64_t count, float cap) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 x = Load<F32>(scores + i) / cap, size = F32(I32(x) & kMagnitude), square = x * x;
    const F32 decay = Exp(-2.f * size), far = (1.f - decay) / (1.f + decay);
    F32 near = Splat<F32>(62.f / 2835);  // near zero, that difference would cancel
    for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) near = near * square + term;
    Store(scores + i, cap * (size < 0.25f ? near * x : x < 0.f ? -far : far));
  }
}

void Attend(const Attention& a, Pool& pool) {
  const int64_t* shape = a.out.shape;
  Require(
      a.queries.type == Type::kF32 && a.queries.HasShape(shape[0], shape[1], shape[2], shape[3]),
      "attention's queries");
  Require(a.keys.batch() == shape[0] && shape[2] % a.keys.groups() == 0, "the keys");
  Require(a.values.batch() == shape[0] && a.values.groups() == a.keys.groups() &&
              a.values.capacity() == a.keys.capacity(),
          "the values");
  Require(!a.bias.size() || (a.bias.type == Type::kF32 && BroadcastsToScores(a.bias, a)),
          "attention's bias");
  Require(!a.mask.size() || (a.mask.item_bytes == 1 && BroadcastsToScores(a.mask, a)),
          "attention's mask");
  (a.rows() <= kMostFewRows ? AttendWithFewRows : AttendWithManyRows)(a, pool);
}

}  // namespace sdpa

// The queries come scaled.
void kernels::attention(const Call& call) {
  using namespace sdpa;
  const Operands a = call.Arrays<Operands>();
  const Settings settings = call.Settings<Settings>();
  Require(a.out.type == Type::kF32 && a.out.size(), "attention's result");
  Require(a.sequences.Holds(Type::kS32, 3 * a.out.shape[0]), "the sequences' lengths");
  Require(!a.log_sums.size() || a.log_sums.Holds(Type::kF32, a.out.rows()), "the residual");
  const Packed keys(a.keys, a.key_tables, settings.keys, a.out.columns());
  const Packed values(a.values, a.value_tables, settings.values, a.out.columns());
  float* log_sums = a.log_sums.size() ? a.log_sums.as<float>() : nullptr;
  Attend({a.queries, a.out, keys, values, a.sequences.as<Sequence>(), settings.scoring, a.bias,
          a.mask, log_sums},
         call.pool);
}
