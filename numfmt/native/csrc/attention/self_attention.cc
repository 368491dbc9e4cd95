// A decoder's layer in one call: RoPE, the write to the cache, and then causal attention.
#include <optional>
#include <vector>

#include "attention/attention.h"
#include "runtime/threads.h"

namespace sdpa {

namespace {

constexpr int64_t kTaskHeads = 64;  // of keys, which are quantized together with their values

// qkv is [batch, length, heads + 2 * groups, width]. The new cache takes the place of the old.
struct Operands {
  Leaves old_keys, old_values;
  Array qkv, cos, sin, start, tables, bounds, channels, turns, turns_by_pair;
  Leaves keys, values;
  Array out;
};

// Those of the quantize kernel follow, if the cache is quantized.
struct Settings {
  Storage storage;
  Scoring scoring;
  float scale;
  int32_t rotation, centres_keys;
};

void CheckOperands(const Operands& a, const Storage& storage, const Packed& keys) {
  const int64_t batch = a.out.shape[0], length = a.out.shape[1];
  const int64_t heads = a.out.shape[2], width = a.out.shape[3], groups = keys.groups();
  Require(a.out.type == Type::kF32 && a.out.size() && width % 16 == 0, "attention's result");
  Require(a.qkv.type == Type::kF32 && a.qkv.HasShape(batch, length, heads + 2 * groups, width) &&
              heads % groups == 0,
          "attention's queries, keys and values");
  const int64_t half = a.cos.size() / length;
  Require(2 * half <= width && a.cos.Holds(Type::kF32, length * half) &&
              a.sin.Holds(Type::kF32, length * half),
          "RoPE's angles");
  Require(a.start.Holds(Type::kS32, 1), "the cache's length");
  const bool dense = storage.codes == Storage::kFloat32;
  Require(storage.heads_first && (dense || storage.bits == 4 || storage.bits == 8), "the scheme");
  for (auto leaf : {&Leaves::codes, &Leaves::scales, &Leaves::zeros}) {
    const Array &key = a.keys.*leaf, &value = a.values.*leaf;
    const bool whole = key.HasShape(batch, groups, keys.capacity(), key.columns()) &&
                       value.HasShape(batch, groups, keys.capacity(), key.columns());
    Require((whole && key.type == value.type) || !(key.size() + value.size()), "the cache");
  }
  Require(dense || (a.keys.scales.size() && a.bounds.rows() == 1), "the cache's scales");
}

// Rotates the new positions, writes their keys and values to the cache, and leaves their queries
// in the result.
class Appender {
 public:
  Appender(const Call& call, const Operands& a, const Settings& settings, const Channels* channels)
      : call_(call),
        a_(a),
        settings_(settings),
        channels_(channels),
        length_(a.out.shape[1]),
        heads_(a.out.shape[2]),
        width_(a.out.shape[3]),
        groups_(a.keys.codes.shape[1]) {}

  // Heads of keys are numbered by batch, position and group.
  void Run(int64_t first, int64_t count) const {
    const bool dense = settings_.storage.codes == Storage::kFloat32;
    const Scratch<float> rows((2 * count + 2) * width_);
    for (int64_t i = 0; i < count; ++i) {
      float* key = dense ? Dense(a_.keys, first + i) : rows + 2 * i * width_;
      float* value = dense ? Dense(a_.values, first + i) : key + width_;
      Prepare(first + i, key, value, rows + 2 * count * width_);
    }
    if (!dense) Quantize(first, count, rows);
  }

 private:
  int64_t Position(int64_t head) const {
    return *a_.start.as<int32_t>() + head / groups_ % length_;
  }
  int64_t Place(int64_t head) const {
    const int64_t batch = head / groups_ / length_;
    return (batch * groups_ + head % groups_) * a_.keys.codes.shape[2] + Position(head);
  }
  float* Dense(const Leaves& cache, int64_t head) const {
    return cache.codes.as<float>() + Place(head) * width_;
  }

  void Prepare(int64_t head, float* key, float* value, float* scratch) const {
    const int64_t token = head / groups_, group = head % groups_, shared = heads_ / groups_;
    const int64_t half = a_.cos.size() / length_, angle = token % length_ * half;
    const float* given = a_.qkv.as<float>() + token * (heads_ + 2 * groups_) * width_;
    const float *cos = a_.cos.as<float>() + angle, *sin = a_.sin.as<float>() + angle;
    const float scale = settings_.scale;
    for (int64_t q = group * shared; q < (group + 1) * shared; ++q) {
      float* query = a_.out.as<float>() + (token * heads_ + q) * width_;
      Rope(given + q * width_, cos, sin, half, width_, query);
      for (int64_t i = 0; i < width_; i += kLanes) Store(query + i, Load<F32>(query + i) * scale);
      if (channels_) channels_->MatchQuery(group, query);
    }
    Rope(given + (heads_ + group) * width_, cos, sin, half, width_, key);
    std::copy_n(given + (heads_ + groups_ + group) * width_, width_, value);
    if (!channels_) return;
    channels_->StoreKey(group, Position(head), key, scratch);
    channels_->StoreValue(group, value);
  }

  // `rows` has a key and then a value for each head.
  void Quantize(int64_t first, int64_t count, float* rows) const {
    const Leaves& like = a_.keys;
    const int64_t blocks = like.scales.columns(), zero_count = like.zeros.size() ? blocks : 0;
    const int64_t code_bytes = like.codes.row_bytes(), scale_bytes = like.scales.row_bytes();
    const Scratch<uint8_t> bytes(2 * count * (code_bytes + scale_bytes + zero_count));
    const Array codes{bytes, Type::kU8, 1, {1, 1, 2 * count, code_bytes}};
    const Array scales{
        codes.row(2 * count), like.scales.type, like.scales.item_bytes, {1, 1, 2 * count, blocks}};
    const Array zeros{scales.row(2 * count), Type::kU8, 1, {1, 1, 2 * count, zero_count}};
    const Array arrays[] = {
        {rows, Type::kF32, 4, {1, 1, 2 * count, width_}}, a_.bounds, codes, scales, zeros};
    NoPool alone;
    kernels::quantize({arrays, 5, static_cast<const char*>(call_.settings) + sizeof(Settings),
                       call_.settings_bytes - sizeof(Settings), alone});

    const int bits = settings_.storage.bits;
    for (int64_t row = 0; row < 2 * count; ++row) {
      const Leaves& cache = row % 2 ? a_.values : a_.keys;
      const int64_t place = Place(first + row / 2);
      std::memcpy(cache.codes.row(place), codes.row(row), code_bytes);
      std::memcpy(cache.scales.row(place), scales.row(row), scale_bytes);
      for (int64_t i = 0; i < zero_count; ++i) {
        uint8_t& byte = cache.zeros.row(place)[i * bits / 8];
        byte = i * bits % 8 ? byte | zeros.row(row)[i] << 4 : zeros.row(row)[i];
      }
    }
  }

  const Call& call_;
  const Operands& a_;
  const Settings& settings_;
  const Channels* channels_;
  const int64_t length_, heads_, width_, groups_;
};

}  // namespace

}  // namespace sdpa

void kernels::self_attention(const Call& call) {
  using namespace sdpa;
  const Operands a = call.Arrays<Operands>();
  Require(call.settings_bytes >= sizeof(Settings), "the number of settings");
  const Settings settings = Load<Settings>(call.settings);
  const int64_t batch = a.out.shape[0], length = a.out.shape[1], width = a.out.shape[3];
  const Packed keys(a.keys, a.tables, settings.storage, width);
  const Packed values(a.values, a.tables, settings.storage, width);
  CheckOperands(a, settings.storage, keys);
  std::optional<Channels> channels;
  if (a.channels.size()) {
    channels.emplace(a.channels, a.turns, a.turns_by_pair, settings.rotation, settings.centres_keys,
                     keys);
  }
  const int32_t start = *a.start.as<int32_t>();
  if (start < 0 || start + length > keys.capacity())
    return void(std::fill_n(a.out.as<float>(), a.out.size(), __builtin_nanf("")));

  // The first task runs on this thread, where the quantize kernel may refuse its settings.
  const Appender appender(call, a, settings, channels ? &*channels : nullptr);
  const int64_t heads = batch * length * keys.groups();
  const int workers = Workers(call.pool, a.qkv.size() / 2);
  const auto append = [&](int64_t task) {
    appender.Run(task * kTaskHeads, std::min(kTaskHeads, heads - task * kTaskHeads));
  };
  append(0);
  ForEach(call.pool, workers, (heads - 1) / kTaskHeads,
          [&](int64_t task, int) { append(task + 1); });

  const std::vector<Sequence> sequences(batch, {start, int32_t(length), int32_t(start + length)});
  Attention attention{a.out, a.out, keys, values, sequences.data(), settings.scoring};
  if (channels && channels->centres_keys()) attention.centres = &*channels;
  Attend(attention, call.pool);
  if (!channels) return;
  ForEach(call.pool, workers, batch * length, [&](int64_t token, int) {
    const int64_t count = a.out.shape[2], shared = attention.shared();
    for (int64_t head = 0; head < count; ++head)
      channels->RestoreOutput(head / shared, a.out.as<float>() + (token * count + head) * width);
  });
}
