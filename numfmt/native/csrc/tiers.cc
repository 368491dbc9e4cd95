// The tiered lossless code, from the last tier to the first. See numfmt/native/tiers.py.
#include "product.h"

namespace {

int64_t Weights(const Product& p) { return int64_t(p.steps) * kStep * kPanel; }

}  // namespace

int64_t RankBytes(const Product& p) { return Weights(p) + kTierUnitFields; }

// Bounds are checked, so that even a tree of zeros in the weight's place reads nothing outside it.
void ExpandTiers(const Product& p, int64_t index, Panel& panel, uint8_t* ranks, uint8_t* scratch) {
  const uint32_t* starts = p.starts.as<uint32_t>() + index * (kTiers + 1);
  const uint8_t* stream = p.planes[1].as<uint8_t>();
  const int64_t all_units = p.planes[1].size() / kTierUnitBytes,
                most = Weights(p) / kTierUnitFields;
  panel.planes[1] = stream + std::min<int64_t>(starts[0], all_units - most) * kTierUnitBytes;
  panel.later = ranks;
  const uintptr_t next_panel = (starts[kTiers] - starts[0]) * kTierUnitBytes;
  for (int tier = kTiers - 1; tier > 0; --tier) {
    const int64_t first = std::min<int64_t>(starts[tier], all_units);
    const int64_t units = std::min({starts[tier + 1] - first, all_units - first, most});
    const uint8_t *unit = stream + first * kTierUnitBytes, *next = tier % 2 ? scratch : ranks;
    uint8_t* to = tier % 2 ? ranks : scratch;
    for (int64_t left = units; left > 0; --left, unit += kTierUnitBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(unit) + next_panel));
      UNROLLED for (int i = 0; i < kTierUnitFields; i += kVectorBytes, to += kVectorBytes) {
        const U8 field = TierFields(unit, i);
        Store(to, tier < kTiers - 1 ? field + Expand(next, U8(field == 3)) : field);
      }
    }
  }
}
