// Attention for prefill, where arithmetic sets the pace. Each lane is a query, so keys and values
// need no transposition, and the online softmax needs no sum across lanes.
#include "attention/slabs.h"
#include "runtime/threads.h"

namespace sdpa {

namespace {

constexpr int kTaskRows = 192;  // which share each decoded tile
constexpr int kSlabs = kTaskRows / kSlab;

void TransposeSquare(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  F32 square[kLanes];
  UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = Load<F32>(from + i * from_stride);
  Transpose(square);
  UNROLLED for (int i = 0; i < kLanes; ++i) Store(to + i * to_stride, square[i]);
}

// The state of the online softmax for kSlab rows.
struct Slab {
  int64_t first_row, rows;
  Group::Span any, all;  // the keys that some row sees, and that every row sees
  int32_t firsts[kSlab], ends[kSlab];
  float tops[kSlab], sums[kSlab];
  float *queries, *mixed;  // [width][kSlab]
};

class Worker {
 public:
  static int64_t Room(const Attention& a) {
    return (2 * kTaskRows + kLanes) * a.keys.padded() + kKeys * kSlab + a.keys.room() +
           a.values.room();
  }

  Worker(const Attention& a, int64_t group, float* room)
      : a_(a),
        group_(a, group),
        width_(a.keys.padded()),
        state_(room),
        spare_(state_ + 2 * kTaskRows * width_),
        scores_(spare_ + kLanes * width_),
        keys_(scores_ + kKeys * kSlab),
        values_(keys_ + a.keys.room()) {}

  void Run(int64_t first_row, int64_t end_row) {
    Slab slabs[kSlabs];
    const int count = Ceil(end_row - first_row, kSlab);
    for (int i = 0; i < count; ++i) {
      Slab& slab = slabs[i];
      slab.first_row = first_row + i * kSlab;
      slab.rows = std::min<int64_t>(kSlab, end_row - slab.first_row);
      slab.queries = state_ + 2 * i * kSlab * width_, slab.mixed = slab.queries + kSlab * width_;
      Start(slab);
    }
    const Group::Span visible = group_.Visible(first_row, end_row);
    for (int64_t first = visible.first / kKeys * kKeys; first < visible.end; first += kKeys) {
      Decode(first, std::min<int64_t>(kKeys, visible.end - first));
      for (int i = 0; i < count; ++i) {
        WithConstant<kVectors>(Ceil(slabs[i].rows, kLanes),
                               [&](auto vectors) { Step<vectors>(slabs[i], first); });
      }
    }
    for (int i = 0; i < count; ++i) Finish(slabs[i]);
  }

 private:
  void Start(Slab& slab) {
    slab.any = slab.all = group_.Visible(slab.first_row, slab.first_row + slab.rows);
    for (int r = 0; r < kSlab; ++r) {  // the lanes past the last row repeat it
      const int64_t row = slab.first_row + std::min<int64_t>(r, slab.rows - 1);
      const Group::Span own = group_.Visible(row);
      slab.firsts[r] = own.first, slab.ends[r] = own.end, slab.tops[r] = kMasked, slab.sums[r] = 0;
      slab.all = {std::max(slab.all.first, own.first), std::min(slab.all.end, own.end)};
      float* query = spare_ + r % kLanes * width_;
      Store(query + width_ - kLanes, F32{});
      std::copy_n(group_.Query(row), a_.width(), query);
      for (int64_t i = 0; r % kLanes == kLanes - 1 && i < width_; i += kLanes)
        TransposeSquare(spare_ + i, width_, slab.queries + i * kSlab + r + 1 - kLanes, kSlab);
    }
    std::fill_n(slab.mixed, kSlab * width_, 0.f);
  }

  void Decode(int64_t first, int count) {
    a_.keys.Decode(group_.batch, group_.head, first, count, keys_);
    a_.values.Decode(group_.batch, group_.head, first, count, values_);
    if (a_.centres) a_.centres->AddCentres(group_.head, first, count, keys_, spare_);
    std::fill(keys_ + count * width_, keys_ + Ceil(count, kColumns) * kColumns * width_, 0.f);
  }

  // Takes in the tile that starts at this position.
  template <int Vectors>
  void Step(Slab& slab, int64_t tile_start) {
    const int64_t width = width_;
    const int64_t from = std::max(slab.any.first, tile_start);
    const int64_t count = std::min(slab.any.end, tile_start + kKeys) - from;
    if (count <= 0) return;
    const int64_t skipped = from - tile_start;
    for (int64_t key = skipped / kColumns * kColumns; key < skipped + count; key += kColumns) {
      Multiply<Vectors, false>(slab.queries, keys_ + key * width, width, width, nullptr,
                               scores_ + key * kSlab);
    }
    float* scores = scores_ + skipped * kSlab;
    for (int64_t key = 0; a_.scoring.cap && key < count; ++key)
      SoftCap(scores + key * kSlab, Vectors * kLanes, a_.scoring.cap);
    for (int64_t r = 0; (a_.bias.size() || a_.mask.size()) && r < slab.rows; ++r)
      group_.Adjust(slab.first_row + r, from, count, scores + r, kSlab);
    if (from < slab.all.first || from + count > slab.all.end)
      Hide<Vectors>(slab, from, count, scores);

    float kept[kSlab];
    Weigh<Vectors>(slab, count, scores, kept);
    for (int64_t i = 0; i < width; i += kColumns) {
      Multiply<Vectors, true>(scores, values_ + skipped * width + i, width, count, kept,
                              slab.mixed + i * kSlab);
    }
  }

  template <int Vectors>
  static void Hide(const Slab& slab, int32_t first, int count, float* scores) {
    for (int lane = 0; lane < Vectors * kLanes; lane += kLanes) {
      const I32 firsts = Load<I32>(slab.firsts + lane), ends = Load<I32>(slab.ends + lane);
      for (int key = 0; key < count; ++key) {
        float* score = scores + key * kSlab + lane;
        const F32 unless_early = first + key >= firsts ? Load<F32>(score) : kMasked;
        Store(score, first + key < ends ? unless_early : kMasked);
      }
    }
  }

  // Turns scores into weights. `kept` gets the factor by which earlier weights shrink.
  template <int Vectors>
  static void Weigh(Slab& slab, int count, float* scores, float* kept) {
    F32 tops[Vectors], sums[Vectors] = {};
    UNROLLED for (int v = 0; v < Vectors; ++v) tops[v] = Load<F32>(slab.tops + v * kLanes);
    for (int key = 0; key < count; ++key) {
      UNROLLED for (int v = 0; v < Vectors; ++v) tops[v] =
          Max(Load<F32>(scores + key * kSlab + v * kLanes), tops[v]);
    }
    for (int key = 0; key < count; ++key) {
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        float* score = scores + key * kSlab + v * kLanes;
        const F32 weight = Exp(Load<F32>(score) - tops[v]);
        Store(score, weight);
        sums[v] += weight;
      }
    }
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const F32 share = Exp(Load<F32>(slab.tops + v * kLanes) - tops[v]);
      Store(kept + v * kLanes, share);
      Store(slab.tops + v * kLanes, tops[v]);
      Store(slab.sums + v * kLanes, Load<F32>(slab.sums + v * kLanes) * share + sums[v]);
    }
  }

  void Finish(const Slab& slab) {
    for (int r = 0; r < slab.rows; ++r) {
      for (int64_t i = 0; r % kLanes == 0 && i < width_; i += kLanes)
        TransposeSquare(slab.mixed + i * kSlab + r, kSlab, spare_ + i, width_);
      group_.Finish(slab.first_row + r, slab.tops[r], slab.sums[r], spare_ + r % kLanes * width_,
                    values_);
    }
  }

  const Attention& a_;
  Group group_;
  const int64_t width_;
  float *const state_, *const spare_, *const scores_, *const keys_, *const values_;
};

}  // namespace

void AttendWithManyRows(const Attention& a, Pool& pool) {
  const int64_t groups = a.keys.batch() * a.keys.groups(), rows = a.rows();
  const int64_t parts = Ceil(rows, kTaskRows), room = Worker::Room(a);
  const int workers = Workers(pool, double(a.out.size()) * a.keys.capacity() / kLanes);
  const Scratch<float> scratch(workers * room);
  ForEach(pool, workers, groups * parts, [&](int64_t task, int thread) {
    const int64_t first = (parts - 1 - task % parts) * kTaskRows;  // the longest parts come first
    Worker(a, task / parts, scratch + thread * room).Run(first, std::min(first + kTaskRows, rows));
  });
}

}  // namespace sdpa
