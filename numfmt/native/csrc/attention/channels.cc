#include "attention/channels.h"

namespace sdpa {

namespace {

template <int Distance = 1>
INLINE F32 Butterflies(F32 x) {
  constexpr std::make_index_sequence<kLanes> kEach;
  const F32 signs = Blended<Distance>(Splat<F32>(1.f), Splat<F32>(-1.f), kEach);
  x = x * signs + Swapped<Distance>(x, kEach);
  if constexpr (2 * Distance < kLanes) return Butterflies<2 * Distance>(x);
  return x;
}

// x = change(x, y), a vector at a time.
template <class Change>
INLINE void Update(float* x, const float* y, int64_t width, Change change) {
  for (int64_t i = 0; i < width; i += kLanes)
    Store(x + i, change(Load<F32>(x + i), Load<F32>(y + i)));
}

constexpr auto kPlus = [](F32 a, F32 b) { return a + b; };
constexpr auto kMinus = [](F32 a, F32 b) { return a - b; };
constexpr auto kTimes = [](F32 a, F32 b) { return a * b; };
constexpr auto kOver = [](F32 a, F32 b) { return a / b; };

}  // namespace

Channels::Channels(const Array& vectors, const Array& turns, const Array& turns_by_pair,
                   int rotation, bool centres_keys, const Packed& keys)
    : vectors_(vectors.as<float>()),
      turns_(turns.as<float>()),
      turns_by_pair_(turns_by_pair.as<float>()),
      width_(keys.padded()),
      half_(turns.size() ? turns.columns() / 2 : 0),
      rotation_(rotation),
      centres_keys_(centres_keys) {
  Require(vectors.type == Type::kF32 && vectors.HasShape(1, keys.groups(), kVectors, width_),
          "the centres and gains of a cache");
  Require(
      rotation == 1 || (rotation >= kLanes && !(rotation & (rotation - 1)) && !(width_ % rotation)),
      "the rotation of a cache");
  Require(2 * half_ <= width_ && turns_by_pair.Holds(Type::kF32, 2 * half_ * kKeys) &&
              turns.Holds(Type::kF32, (kKeys + Ceil(keys.capacity(), kKeys)) * 2 * half_),
          "the angles of the keys' centres");
}

void Channels::Hadamard(float* x) const {
  if (rotation_ == 1) return;
  const int64_t width = width_;
  const float factor = 1 / __builtin_sqrtf(rotation_);
  for (int64_t i = 0; i < width; i += kLanes) Store(x + i, Butterflies(Load<F32>(x + i) * factor));
  for (int64_t distance = kLanes; distance < rotation_; distance *= 2) {
    for (int64_t run = 0; run < width; run += 2 * distance) {
      for (int64_t i = run; i < run + distance; i += kLanes) {
        const F32 a = Load<F32>(x + i), b = Load<F32>(x + i + distance);
        Store(x + i, a + b), Store(x + i + distance, a - b);
      }
    }
  }
}

void Channels::Turn(int64_t row, const float* from, float* to) const {
  const float* cos = turns_ + row * 2 * half_;
  Rope(from, cos, cos + half_, half_, width_, to);
}

// `of_tile` is the centre, turned to the start of this position's tile.
void Channels::CentreAt(int64_t group, int64_t position, const float* of_tile, float* to) const {
  position ? Turn(position % kKeys, of_tile, to) : Turn(kKeys, Of(group, kFirstKeyCentre), to);
}

void Channels::StoreKey(int64_t group, int64_t position, float* key, float* scratch) const {
  if (centres_keys_) {
    Turn(kKeys + position / kKeys, Of(group, kKeyCentre), scratch);
    CentreAt(group, position, scratch, scratch + width_);
    Update(key, scratch + width_, width_, kMinus);
  }
  Update(key, Of(group, kKeyGain), width_, kOver);
  Hadamard(key);
}

void Channels::StoreValue(int64_t group, float* value) const {
  Update(value, Of(group, kValueCentre), width_, kMinus);
  Update(value, Of(group, kValueGain), width_, kOver);
  Hadamard(value);
}

void Channels::MatchQuery(int64_t group, float* query) const {
  Update(query, Of(group, kKeyGain), width_, kTimes);
  Hadamard(query);
}

void Channels::RestoreQuery(int64_t group, float* query) const {
  Hadamard(query);
  Update(query, Of(group, kKeyGain), width_, kOver);
}

void Channels::RestoreOutput(int64_t group, float* output) const {
  Hadamard(output);
  Update(output, Of(group, kValueGain), width_, kTimes);
  Update(output, Of(group, kValueCentre), width_, kPlus);
}

void Channels::AddCentres(int64_t group, int64_t first, int count, float* keys,
                          float* scratch) const {
  float* centre = scratch + width_;
  Turn(kKeys + first / kKeys, Of(group, kKeyCentre), scratch);
  for (int key = 0; key < count; ++key) {
    CentreAt(group, first + key, scratch, centre);
    Update(centre, Of(group, kKeyGain), width_, kOver);
    Hadamard(centre);
    Update(keys + key * width_, centre, width_, kPlus);
  }
}

// A query's product with a turning centre is a sum of the angles' cosines and sines.
void Channels::AddScores(int64_t group, int64_t first, const float* q, float* scores,
                         float* scratch) const {
  const int64_t half = half_;
  float *centre = scratch, *weights = scratch + width_;
  Turn(kKeys + first / kKeys, Of(group, kKeyCentre), centre);
  const auto weigh = [&](auto type, int64_t i) {
    using T = decltype(type);
    const T a = Load<T>(centre + i), b = Load<T>(centre + half + i);
    Store(weights + i, Load<T>(q + i) * a + Load<T>(q + half + i) * b);
    Store(weights + half + i, Load<T>(q + half + i) * a - Load<T>(q + i) * b);
  };
  int64_t pair = 0;
  for (; pair + kLanes <= half; pair += kLanes) weigh(F32{}, pair);
  for (; pair < half; ++pair) weigh(float{}, pair);
  float fixed = 0;
  for (int64_t i = 2 * half; i < width_; ++i) fixed += q[i] * centre[i];

  constexpr int kTile = kKeys / kLanes, kChains = kLanes / 16 + 1;
  F32 sums[kChains][kTile] = {};
  for (int64_t i = 0; i < 2 * half; i += kChains) {
    UNROLLED for (int chain = 0; chain < kChains; ++chain) {
      const float* angles = turns_by_pair_ + (i + chain) * kKeys;
      UNROLLED for (int j = 0; j < kTile; ++j) sums[chain][j] +=
          weights[i + chain] * Load<F32>(angles + j * kLanes);
    }
  }
  const float of_first_key = scores[0];
  UNROLLED for (int j = 0; j < kTile; ++j) {
    F32 sum = Load<F32>(scores + j * kLanes) + fixed;
    UNROLLED for (int chain = 0; chain < kChains; ++chain) sum += sums[chain][j];
    Store(scores + j * kLanes, sum);
  }
  if (first) return;
  CentreAt(group, 0, nullptr, centre);
  F32 products = {};
  for (int64_t i = 0; i < width_; i += kLanes) products += Load<F32>(q + i) * Load<F32>(centre + i);
  scores[0] = of_first_key + Sum(products);
}

}  // namespace sdpa
