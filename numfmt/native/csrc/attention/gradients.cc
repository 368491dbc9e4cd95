// The backward pass of causal self-attention, which computes each tile's weights again.
#include "attention/slabs.h"
#include "runtime/threads.h"

namespace sdpa {

namespace {

// A group's rows go through the heads at each position in turn. All arrays are float32.
struct Operands {
  Array queries, cotangents;  // [1, groups, rows, width]. The queries come scaled.
  Array keys, values;         // [1, groups, positions, width]
  Array log_sums, overlaps;   // [1, 1, groups, rows]. An overlap is cotangent . output.
  Array d_queries;
  // [parts, groups, positions, width]. Each part takes every parts-th slab, and the caller adds
  // them up, so the result does not depend on the number of threads.
  Array d_keys, d_values;
};

struct Settings {
  int32_t left;  // how many positions before its own a query sees
};

// out[key][channel] += the sum over rows of weights[key][row] * rows[row][channel]
template <int Vectors>
INLINE void AddOverRows(const float* weights, const float* rows, int64_t count, int64_t width,
                        float* out) {
  F32 sums[kColumns][Vectors] = {};
  for (int64_t row = 0; row < count; ++row) {
    F32 channels[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) channels[v] =
        Load<F32>(rows + row * width + v * kLanes);
    UNROLLED for (int key = 0; key < kColumns; ++key) {
      const F32 weight = Pinned(Splat<F32>(weights[key * kSlab + row]));
      UNROLLED for (int v = 0; v < Vectors; ++v) sums[key][v] += channels[v] * weight;
    }
  }
  UNROLLED for (int key = 0; key < kColumns; ++key) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      float* to = out + key * width + v * kLanes;
      Store(to, Load<F32>(to) + sums[key][v]);
    }
  }
}

class Worker {
 public:
  static int64_t Room(int64_t width) { return (3 * width + 2 * kKeys) * kSlab; }

  Worker(const Operands& a, int32_t left, int64_t part, int64_t group, float* room)
      : a_(a),
        left_(left),
        group_(group),
        width_(a.queries.columns()),
        rows_(a.queries.shape[2]),
        positions_(a.keys.shape[2]),
        keys_(a.keys.as<float>() + group * positions_ * width_),
        values_(a.values.as<float>() + group * positions_ * width_),
        d_keys_(a.d_keys.as<float>() + (part * a.keys.shape[1] + group) * positions_ * width_),
        d_values_(a.d_values.as<float>() + (d_keys_ - a.d_keys.as<float>())),
        queries_(room),
        cotangents_(queries_ + width_ * kSlab),
        d_queries_(cotangents_ + width_ * kSlab),
        weights_(d_queries_ + width_ * kSlab),
        d_scores_(weights_ + kKeys * kSlab) {
    std::fill_n(d_keys_, positions_ * width_, 0.f);
    std::fill_n(d_values_, positions_ * width_, 0.f);
  }

  // Takes the slab that starts at this row.
  void Run(int64_t first_row) {
    const int64_t count = std::min<int64_t>(kSlab, rows_ - first_row);
    const int64_t at = group_ * rows_ + first_row, shared = rows_ / positions_;
    const float* const queries = a_.queries.as<float>() + at * width_;
    const float* const cotangents = a_.cotangents.as<float>() + at * width_;
    for (int r = 0; r < kSlab; ++r) {  // the lanes past the last row repeat it
      const int64_t own = std::min<int64_t>(r, count - 1);
      lasts_[r] = (first_row + own) / shared;
      log_sums_[r] = a_.log_sums.as<float>()[at + own];
      overlaps_[r] = a_.overlaps.as<float>()[at + own];
      for (int64_t i = 0; i < width_; ++i) {
        queries_[i * kSlab + r] = queries[own * width_ + i];
        cotangents_[i * kSlab + r] = cotangents[own * width_ + i];
      }
    }
    std::fill_n(d_queries_, width_ * kSlab, 0.f);
    const int64_t start = std::max(lasts_[0] - left_, 0) / kColumns * kColumns;
    const int64_t end = Ceil(lasts_[count - 1] + 1, kColumns) * kColumns;
    for (int64_t first = start; first < end; first += kKeys) {
      const int keys = std::min<int64_t>(kKeys, end - first);
      Weigh(first, keys);
      AddToQueries(first, keys);
      AddToKeys(d_scores_, queries, count, keys, d_keys_ + first * width_);
      AddToKeys(weights_, cotangents, count, keys, d_values_ + first * width_);
    }
    float* const out = a_.d_queries.as<float>() + at * width_;
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t i = 0; i < width_; ++i) out[r * width_ + i] = d_queries_[i * kSlab + r];
    }
  }

 private:
  // Finds a tile's weights, and the gradients of its scores.
  void Weigh(int32_t first, int keys) {
    for (int key = 0; key < keys; key += kColumns) {
      const int64_t at = (first + key) * width_;
      Multiply<kVectors, false>(queries_, keys_ + at, width_, width_, nullptr,
                                weights_ + key * kSlab);
      Multiply<kVectors, false>(cotangents_, values_ + at, width_, width_, nullptr,
                                d_scores_ + key * kSlab);
    }
    for (int key = 0; key < keys; ++key) {
      UNROLLED for (int lane = 0; lane < kSlab; lane += kLanes) {
        const int at = key * kSlab + lane;
        const U32 distance = U32(Load<I32>(lasts_ + lane) - (first + key));
        const F32 excess = Min(Load<F32>(weights_ + at) - Load<F32>(log_sums_ + lane), F32{});
        const F32 weight = distance <= uint32_t(left_) ? Exp(excess) : F32{};
        Store(weights_ + at, weight);
        Store(d_scores_ + at, weight * (Load<F32>(d_scores_ + at) - Load<F32>(overlaps_ + lane)));
      }
    }
  }

  void AddToQueries(int64_t first, int keys) {
    float ones[kSlab];
    std::fill_n(ones, kSlab, 1.f);
    for (int64_t i = 0; i < width_; i += kColumns) {
      Multiply<kVectors, true>(d_scores_, keys_ + first * width_ + i, width_, keys, ones,
                               d_queries_ + i * kSlab);
    }
  }

  void AddToKeys(const float* weights, const float* rows, int64_t count, int keys, float* out) {
    for (int key = 0; key < keys; key += kColumns) {
      for (int64_t i = 0; i < width_; i += 2 * kLanes) {
        WithConstant<2>((width_ - i) / kLanes, [&](auto vectors) {
          AddOverRows<vectors>(weights + key * kSlab, rows + i, count, width_,
                               out + key * width_ + i);
        });
      }
    }
  }

  const Operands& a_;
  const int32_t left_;
  const int64_t group_, width_, rows_, positions_;
  const float *const keys_, *const values_;
  float *const d_keys_, *const d_values_;
  float *const queries_, *const cotangents_, *const d_queries_;  // [width][kSlab]
  float *const weights_, *const d_scores_;                       // [kKeys][kSlab]
  int32_t lasts_[kSlab];                                         // each row's own position
  float log_sums_[kSlab], overlaps_[kSlab];
};

}  // namespace

}  // namespace sdpa

void kernels::attention_gradients(const Call& call) {
  using namespace sdpa;
  const Operands a = call.Arrays<Operands>();
  const int32_t left = call.Settings<Settings>().left;
  const int64_t groups = a.keys.shape[1], positions = a.keys.shape[2], width = a.keys.columns();
  const int64_t rows = a.queries.shape[2], parts = a.d_keys.shape[0];
  const auto is = [](const Array& x, int64_t a, int64_t b, int64_t c, int64_t d) {
    return x.type == Type::kF32 && x.size() && x.HasShape(a, b, c, d);
  };
  for (const Array& x : {a.keys, a.values})
    Require(is(x, 1, groups, positions, width), "the keys and the values");
  for (const Array& x : {a.queries, a.cotangents, a.d_queries})
    Require(is(x, 1, groups, rows, width), "the queries and their cotangents");
  for (const Array& x : {a.log_sums, a.overlaps}) Require(is(x, 1, 1, groups, rows), "the sums");
  for (const Array& x : {a.d_keys, a.d_values})
    Require(is(x, parts, groups, positions, width), "the gradients");
  Require(rows % positions == 0 && positions % kColumns == 0 && width % kLanes == 0 && left >= 0,
          "the lengths");

  const int workers = Workers(call.pool, double(a.queries.size()) * positions / kLanes);
  const Scratch<float> scratch(workers * Worker::Room(width));
  ForEach(call.pool, workers, groups * parts, [&](int64_t task, int thread) {
    Worker worker(a, left, task % parts, task / parts, scratch + thread * Worker::Room(width));
    for (int64_t row = task % parts * kSlab; row < rows; row += parts * kSlab) worker.Run(row);
  });
}
