// RoPE, the write to the cache, and causal attention with grouped queries, in float32.
#include <algorithm>

#include "runtime/threads.h"
#include "simd/simd.h"

namespace {

constexpr int kRows = 24;  // queries that share each block of keys while it is in L1
constexpr int kKeys = 32;  // in such a block

// qkv is [batch, length, heads + 2 * groups, width]. The new cache takes the place of the old.
struct Operands {
  Array qkv, cos, sin, start, old_keys, old_values, out, keys, values;
};

void CheckOperands(const Operands& a, int64_t window) {
  const int64_t batch = a.out.shape[0], length = a.out.shape[1];
  const int64_t heads = a.out.shape[2], width = a.out.shape[3];
  const int64_t groups = a.keys.shape[1], capacity = a.keys.shape[2];
  Require(a.out.type == Type::kF32 && a.out.size() && width % kLanes == 0, "attention's result");
  Require(groups && heads % groups == 0 && window > 0, "attention's groups or its window");
  Require(a.qkv.type == Type::kF32 && a.qkv.HasShape(batch, length, heads + 2 * groups, width),
          "attention's queries, keys and values");
  const int64_t angles = a.cos.size() ? length * width / 2 : 0;
  Require(a.cos.Holds(Type::kF32, angles) && a.sin.Holds(Type::kF32, angles), "RoPE's angles");
  Require(a.start.Holds(Type::kS32, 1), "the cache's length");
  for (const Array& cache : {a.keys, a.values}) {
    Require(cache.type == Type::kF32 && cache.HasShape(batch, groups, capacity, width),
            "the cache");
  }
}

// A head at a position, rotated by RoPE if there are angles.
void Rotate(const Operands& a, int64_t position, const float* from, float* to) {
  const int64_t half = a.qkv.columns() / 2;
  if (!a.cos.size()) return void(std::copy_n(from, a.qkv.columns(), to));
  const float *cos = a.cos.as<float>() + position * half,
              *sin = a.sin.as<float>() + position * half;
  const auto turn = [&](auto type, int64_t i) {
    using T = decltype(type);
    const T first = Load<T>(from + i), second = Load<T>(from + half + i);
    Store(to + i, first * Load<T>(cos + i) - second * Load<T>(sin + i));
    Store(to + half + i, second * Load<T>(cos + i) + first * Load<T>(sin + i));
  };
  int64_t i = 0;
  for (; i + kLanes <= half; i += kLanes) turn(F32{}, i);
  for (; i < half; ++i) turn(float{}, i);
}

// For x <= 0, to about one unit in the last place.
INLINE F32 Exp(F32 x) {
  const I32 power = Round(Max(x, Splat<F32>(-88.f)) * 1.44269504f);
  const F32 rest = x - ToFloat(power) * 0.693359375f + ToFloat(power) * 2.12194440e-4f;
  F32 series = Splat<F32>(1.f);
  UNROLLED for (int term = 7; term > 0; --term) series = 1.f + series * (rest * (1.f / term));
  return x < -87.f ? F32{} : series * F32(U32(power + 127) << 23);
}

// Of kLanes keys, among which `last` is the last that exists.
INLINE F32 Scores(const float* q, const float* keys, int64_t width, int64_t last) {
  F32 sums[kLanes] = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    UNROLLED for (int key = 0; key < kLanes; ++key) {
      sums[key] += Load<F32>(q + i) * Load<F32>(keys + std::min<int64_t>(key, last) * width + i);
    }
  }
  return FoldEach(sums, [](F32 a, F32 b) { return a + b; });
}

// In place, with zeros in the rest of each vector. Returns the weights' sum.
float Softmax(float* scores, int64_t first, int64_t end, float scale) {
  const int64_t from = first / kLanes * kLanes, to = Ceil(end, kLanes) * kLanes;
  std::fill(scores + from, scores + first, -__builtin_inff());
  std::fill(scores + end, scores + to, -__builtin_inff());
  F32 largest = Load<F32>(scores + from), sum = {};
  for (int64_t i = from; i < to; i += kLanes) largest = Max(largest, Load<F32>(scores + i));
  const float top = Largest(largest);
  for (int64_t i = from; i < to; i += kLanes) {
    const F32 weight = Exp((Load<F32>(scores + i) - top) * scale);
    Store(scores + i, weight);
    sum += weight;
  }
  return Sum(sum);
}

template <int Vectors>
INLINE void Mix(const float* weights, const float* values, int64_t count, int64_t width,
                float* out) {
  F32 sums[Vectors];
  UNROLLED for (int i = 0; i < Vectors; ++i) sums[i] = Load<F32>(out + i * kLanes);
  for (int64_t key = 0; key < count; ++key, values += width) {
    UNROLLED for (int i = 0; i < Vectors; ++i) sums[i] +=
        weights[key] * Load<F32>(values + i * kLanes);
  }
  UNROLLED for (int i = 0; i < Vectors; ++i) Store(out + i * kLanes, sums[i]);
}

}  // namespace

void kernels::attention(const Call& call) {
  const Operands a = call.Arrays<Operands>();
  const int64_t window = call.Settings<int32_t>();
  CheckOperands(a, window);
  const int64_t start = *a.start.as<int32_t>();
  const int64_t length = a.out.shape[1], heads = a.out.shape[2], width = a.out.shape[3];
  const int64_t groups = a.keys.shape[1], capacity = a.keys.shape[2], shared = heads / groups;
  if (start < 0 || start + length > capacity) {
    std::fill_n(a.out.as<float>(), a.out.size(), __builtin_nanf(""));
    return;
  }
  const int64_t rows = length * shared, parts = Ceil(rows, kRows),
                room = Ceil(start + length, kKeys) * kKeys;
  const int workers = Workers(call.pool, double(a.out.size()) * room / 4);
  const Scratch<float> scratch(workers * kRows * (room + width));
  const float scale = 1 / __builtin_sqrtf(width);
  const auto given = [&](int64_t batch, int64_t position, int64_t head) {
    return a.qkv.as<float>() + ((batch * length + position) * (heads + 2 * groups) + head) * width;
  };
  const auto append = [&](int64_t group, int) {
    for (int64_t position = 0; position < length; ++position) {
      const float* key = given(group / groups, position, heads + group % groups);
      const int64_t place = (group * capacity + start + position) * width;
      Rotate(a, position, key, a.keys.as<float>() + place);
      std::copy_n(key + groups * width, width, a.values.as<float>() + place);
    }
  };
  if (parts > 1) ForEach(call.pool, workers, a.out.shape[0] * groups, append);

  ForEach(call.pool, workers, a.out.shape[0] * groups * parts, [&](int64_t task, int worker) {
    const int64_t group = task / parts, first_row = task % parts * kRows;
    if (parts == 1) append(group, worker);
    const int count = std::min<int64_t>(kRows, rows - first_row);
    const float* keys = a.keys.as<float>() + group * capacity * width;
    const float* values = a.values.as<float>() + group * capacity * width;
    float *scores = scratch + worker * kRows * (room + width), *queries = scores + kRows * room;
    int64_t place[kRows], first[kRows] = {}, end[kRows] = {};
    for (int r = 0; r < count; ++r) {
      const int64_t position = (first_row + r) / shared,
                    head = group % groups * shared + (first_row + r) % shared;
      place[r] = ((group / groups * length + position) * heads + head) * width;
      Rotate(a, position, given(group / groups, position, head), queries + r * width);
      end[r] = start + position + 1, first[r] = std::max<int64_t>(end[r] - window, 0);
    }
    const int64_t earliest = first[0] / kKeys * kKeys, latest = end[count - 1];
    for (int64_t key = earliest; key < latest; key += kLanes) {
      for (int64_t i = 0; i < kLanes * width; i += 16)
        __builtin_prefetch(values + std::min(key * width + i, latest * width), 0, 2);
      for (int r = 0; r < count; ++r) {
        const float *q = queries + r * width, *block = keys + key * width;
        Store(scores + r * room + key, key + kLanes <= latest
                                           ? Scores(q, block, width, kLanes)
                                           : Scores(q, block, width, latest - 1 - key));
      }
    }
    float sums[kRows];
    for (int r = 0; r < count; ++r) {
      sums[r] = Softmax(scores + r * room, first[r], end[r], scale);
      std::fill_n(a.out.as<float>() + place[r], width, 0.f);
    }
    for (int64_t key = earliest; key < latest; key += kKeys) {
      for (int r = 0; r < count; ++r) {
        const int64_t from = std::max(key, first[r]),
                      keys_here = std::min(key + kKeys, end[r]) - from;
        if (keys_here <= 0) continue;
        const float *weights = scores + r * room + from, *block = values + from * width;
        float* out = a.out.as<float>() + place[r];
        int64_t i = 0;
        for (; i + 64 <= width; i += 64)
          Mix<64 / kLanes>(weights, block + i, keys_here, width, out + i);
        for (; i < width; i += kLanes) Mix<1>(weights, block + i, keys_here, width, out + i);
      }
    }
    for (int r = 0; r < count; ++r) {
      float* out = a.out.as<float>() + place[r];
      for (int64_t i = 0; i < width; i += kLanes) Store(out + i, Load<F32>(out + i) / sums[r]);
    }
  });
}
