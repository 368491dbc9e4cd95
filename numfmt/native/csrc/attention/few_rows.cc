// Attention for decoding, where memory sets the pace. Lanes run along a head, and threads share
// out the keys in segments, whose results are then merged.
#include "attention/attention.h"
#include "runtime/threads.h"

namespace sdpa {

namespace {

constexpr int kSegment = 4 * kKeys;
constexpr int kTogether = kLanes == 16 ? 4 : 3;  // rows whose sums stay in registers

// Of a tile's keys. The scores past `count` that fill the last vector mean nothing.
template <int Rows>
void Score(const float* queries, int64_t width, Packed::Rows keys, int count, float* scores,
           Prefetcher ahead) {
  for (int first = 0; first < count; first += kLanes) {
    F32 products[Rows][kLanes];
    for (int four = 0; four < kLanes; four += 4) {
      const float* key[4];
      UNROLLED for (int k = 0; k < 4; ++k) {
        key[k] = keys.data + std::min(first + four + k, count - 1) * keys.stride;
        ahead.Next();
      }
      F32 sums[Rows][4] = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        F32 q[Rows];
        UNROLLED for (int r = 0; r < Rows; ++r) q[r] = Load<F32>(queries + r * width + i);
        UNROLLED for (int k = 0; k < 4; ++k) {
          const F32 part = Pinned(Load<F32>(key[k] + i));
          UNROLLED for (int r = 0; r < Rows; ++r) sums[r][k] += q[r] * part;
        }
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int k = 0; k < 4; ++k) products[r][four + k] = sums[r][k];
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      Store(scores + r * kSegment + first,
            FoldEach(products[r], [](F32 a, F32 b) { return a + b; }));
    }
  }
}

// Adds a tile's weighted values to some vectors of each row of `mixed`.
template <int Rows, int Vectors>
void Mix(const float* weights, Packed::Rows values, int count, float* mixed, int64_t width,
         Prefetcher ahead) {
  F32 sums[Rows][Vectors];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int i = 0; i < Vectors; ++i) sums[r][i] =
        Load<F32>(mixed + r * width + i * kLanes);
  }
  for (int key = 0; key < count; ++key) {
    ahead.Next();
    F32 weight[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) weight[r] = Splat<F32>(weights[r * kSegment + key]);
    UNROLLED for (int i = 0; i < Vectors; ++i) {
      const F32 part = Pinned(Load<F32>(values.data + key * values.stride + i * kLanes));
      UNROLLED for (int r = 0; r < Rows; ++r) sums[r][i] += weight[r] * part;
    }
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int i = 0; i < Vectors; ++i) Store(mixed + r * width + i * kLanes, sums[r][i]);
  }
}

// What a segment gives for each row.
struct Partial {
  float *mixed, *tops, *sums;

  static int64_t Room(int64_t rows, int64_t width) {
    return rows * width + Ceil(2 * rows, 16) * 16;
  }
  Partial(float* room, int64_t rows, int64_t width)
      : mixed(room), tops(room + rows * width), sums(tops + rows) {}
};

class Worker {
 public:
  static int64_t Room(const Attention& a) {
    const int64_t width = a.keys.padded();
    return a.rows() * (2 * width + kSegment) + 2 * width + std::max(a.keys.room(), a.values.room());
  }

  Worker(const Attention& a, int64_t group, float* room)
      : a_(a),
        group_(a, group),
        rows_(a.rows()),
        width_(a.keys.padded()),
        visible_(group_.Visible(0, rows_)),
        queries_(room),
        restored_(queries_ + rows_ * width_),
        scores_(restored_ + rows_ * width_),
        spare_(scores_ + rows_ * kSegment),
        tile_(spare_ + 2 * width_) {}

  static int64_t Segments(Group::Span span) {
    return std::max<int64_t>(Ceil(span.end, kSegment) - span.first / kSegment, 1);
  }
  int64_t segments() const { return Segments(visible_); }

  void Run(int64_t segment, Partial partial) {
    const int64_t start = (visible_.first / kSegment + segment) * kSegment;
    const int64_t first = std::max(start, visible_.first / kKeys * kKeys);
    const int64_t end = std::min(start + kSegment, visible_.end);
    LoadQueries();
    for (int64_t key = first; key < end; key += kKeys)
      ScoreTile(key, std::min<int64_t>(kKeys, end - key), scores_ + key - first);
    for (int64_t row = 0; row < rows_; ++row) Weigh(row, first, end, partial);
    std::fill_n(partial.mixed, rows_ * width_, 0.f);
    for (int64_t key = first; key < end; key += kKeys) {
      const int64_t from = std::max(key, visible_.first), to = std::min(key + kKeys, end);
      MixTile(from, to - from, scores_ + from - first, partial.mixed);
    }
  }

  // The partial results lie in a row, and the first takes in the others.
  void Merge(float* partials) {
    const Partial all(partials, rows_, width_);
    const int64_t count = segments(), room = Partial::Room(rows_, width_);
    for (int64_t row = 0; row < rows_; ++row) {
      float *mixed = all.mixed + row * width_, top = all.tops[row], sum = all.sums[row];
      for (int64_t segment = 1; segment < count; ++segment) {
        const Partial next(partials + segment * room, rows_, width_);
        const float greater = std::max(top, next.tops[row]);
        const F32 shares = Exp(F32{top - greater, next.tops[row] - greater});
        top = greater, sum = sum * shares[0] + next.sums[row] * shares[1];
        for (int64_t i = 0; i < width_; i += kLanes) {
          Store(mixed + i, Load<F32>(mixed + i) * shares[0] +
                               Load<F32>(next.mixed + row * width_ + i) * shares[1]);
        }
      }
      group_.Finish(row, top, sum, mixed, tile_);
    }
  }

 private:
  void LoadQueries() {
    for (int64_t row = 0; row < rows_; ++row) {
      Store(queries_ + (row + 1) * width_ - kLanes, F32{});
      std::copy_n(group_.Query(row), a_.width(), queries_ + row * width_);
      if (!a_.centres) continue;
      std::copy_n(queries_ + row * width_, width_, restored_ + row * width_);
      a_.centres->RestoreQuery(group_.head, restored_ + row * width_);
    }
  }

  // Meanwhile the same positions' values are fetched.
  void ScoreTile(int64_t first, int count, float* scores) {
    const Packed::Rows keys = a_.keys.Read(group_.batch, group_.head, first, count, tile_);
    Prefetcher ahead = a_.values.Ahead(group_.batch, group_.head, first, count);
    for (int64_t row = 0; row < rows_; row += kTogether, ahead = {}) {
      WithConstant<kTogether>(rows_ - row, [&](auto rows) {
        Score<rows>(queries_ + row * width_, width_, keys, count, scores + row * kSegment, ahead);
      });
    }
    for (int64_t row = 0; a_.centres && row < rows_; ++row) {
      float* own = scores + row * kSegment;
      std::fill(own + count, own + kKeys, 0.f);
      a_.centres->AddScores(group_.head, first, restored_ + row * width_, own, spare_);
    }
  }

  // Turns a row's scores into weights.
  void Weigh(int64_t row, int64_t first, int64_t end, Partial partial) {
    float* scores = scores_ + row * kSegment;
    const int64_t count = Ceil(end - first, kLanes) * kLanes;
    if (a_.scoring.cap) SoftCap(scores, count, a_.scoring.cap);
    group_.Adjust(row, first, end - first, scores, 1);
    const Group::Span own = group_.Visible(row);
    std::fill(scores, scores + std::clamp<int64_t>(own.first - first, 0, count), kMasked);
    std::fill(scores + std::clamp<int64_t>(own.end - first, 0, count), scores + count, kMasked);
    F32 tops = Splat<F32>(kMasked), sums = {};
    for (int64_t i = 0; i < count; i += kLanes) tops = Max(Load<F32>(scores + i), tops);
    const float top = Largest(tops);
    for (int64_t i = 0; i < count; i += kLanes) {
      const F32 weights = Exp(Load<F32>(scores + i) - top);
      Store(scores + i, weights);
      sums += weights;
    }
    partial.tops[row] = top, partial.sums[row] = Sum(sums);
  }

  // Meanwhile the keys that this thread is likely to take next are fetched.
  void MixTile(int64_t first, int count, const float* weights, float* mixed) {
    const Packed::Rows values = a_.values.Read(group_.batch, group_.head, first, count, tile_);
    Prefetcher ahead = NextKeys(first);
    for (int64_t row = 0; row < rows_; row += kTogether) {
      WithConstant<kTogether>(rows_ - row, [&](auto rows) {
        for (int64_t i = 0; i < width_; ahead = {}) {
          const bool wide = i + 4 * kLanes <= width_;
          const auto mix = wide ? Mix<rows, 4> : Mix<rows, 1>;
          mix(weights + row * kSegment, {values.data + i, values.stride}, count,
              mixed + row * width_ + i, width_, ahead);
          i += wide ? 4 * kLanes : kLanes;
        }
      });
    }
  }

  Prefetcher NextKeys(int64_t position) const {
    int64_t batch = group_.batch, head = group_.head, first = position + kSegment;
    if (first / kSegment * kSegment >= visible_.end) {
      first = visible_.first / kSegment * kSegment + position % kSegment;
      if (++head == a_.keys.groups()) head = 0, ++batch;
      if (batch == a_.keys.batch()) return {};
    }
    return a_.keys.Ahead(batch, head, first, std::min<int64_t>(kKeys, visible_.end - first));
  }

  const Attention& a_;
  Group group_;
  const int64_t rows_, width_;
  const Group::Span visible_;
  float *const queries_, *const restored_, *const scores_, *const spare_, *const tile_;
};

}  // namespace

void AttendWithFewRows(const Attention& a, Pool& pool) {
  const int64_t groups = a.keys.batch() * a.keys.groups(), rows = a.rows(), width = a.keys.padded();
  int64_t segments = 1, keys = 0;
  for (int64_t group = 0; group < groups; group += a.keys.groups()) {
    const Group::Span visible = Group(a, group).Visible(0, rows);
    segments = std::max(segments, Worker::Segments(visible));
    keys += (visible.end - visible.first) * a.keys.groups();
  }
  const int workers = Workers(pool, double(keys) * width * (4 + rows) / 4);
  const int64_t own = Worker::Room(a), each = Partial::Room(rows, width);
  const Scratch<float> scratch(workers * own + groups * segments * each);
  float* partials = scratch + workers * own;
  ForEach(pool, workers, groups * segments, [&](int64_t task, int thread) {
    Worker worker(a, task / segments, scratch + thread * own);
    if (task % segments >= worker.segments()) return;
    worker.Run(task % segments, Partial(partials + task * each, rows, width));
    if (segments == 1) worker.Merge(partials + task * each);
  });
  if (segments == 1) return;
  const int merging = std::min(workers, Workers(pool, groups * segments * each / 4));
  ForEach(pool, merging, groups, [&](int64_t group, int thread) {
    Worker(a, group, scratch + thread * own).Merge(partials + group * segments * each);
  });
}

}  // namespace sdpa
