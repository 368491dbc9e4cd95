// Checks a product's arrays against its settings, so that no kernel reads past one or misreads it.
#include "product.h"

namespace {

bool IsLossless(const Product& p) {
  return p.decoder == Decoder::kFixed || p.decoder == Decoder::kTiered;
}

bool DecodesItsWidth(const Product& p) {
  switch (p.decoder) {
    case Decoder::kIntegers:
    case Decoder::kFloats:
    case Decoder::kTable:
      return p.bits >= 1 && p.bits <= 8;
    case Decoder::kByteTable:
    case Decoder::kFloatTable:
      return p.bits == 4;
    default:
      return p.decoder >= Decoder::kBf16 && p.decoder <= Decoder::kTiered;
  }
}

void CheckSettings(const Product& p) {
  Require(DecodesItsWidth(p) && (!HasIntegerWeights(p) || p.largest > 0), "the weight's decoder");
  Require(p.steps > 0 && p.steps % 2 == 0 && p.block_steps > 0, "the weight's blocks");
  Require(p.scale_type >= ScaleType::kNone && p.scale_type <= ScaleType::kFp32WithOffsets &&
              p.nested_blocks > 0 && !(p.nested_blocks & (p.nested_blocks - 1)),
          "the weight's block scales");
}

void CheckActivations(const Product& p) {
  const bool quantized = p.x.type == Type::kS8 || p.x.type == Type::kU8;
  Require((quantized || p.x.IsFloat32OrBf16()) && p.x.size(), "the activations");
  Require(p.x.columns() <= int64_t(p.steps) * kStep && p.x_block_steps > 0, "the activations");
  Require(quantized
              ? p.x_scale.type == Type::kF32 && p.x_scale.size() && p.x_scale.rows() == p.x.rows()
              : !p.x_scale.size(),
          "the activations' scales");
  Require(p.out.IsFloat32OrBf16() && p.out.size() && p.out.rows() == p.x.rows(), "the product");
}

// A plane is `[streams, panels, bytes]`, with `width` bits for each weight.
void CheckPlane(const Product& p, const Array& plane, int width, int64_t panels) {
  const Type type = width <= 8 ? Type::kU8 : width == 16 ? Type::kU16 : Type::kU32;
  const int64_t streams = width >= 4 ? 4 : 2, bytes = int64_t(p.steps) * kStep * kPanel * width / 8;
  Require(plane.type == type && plane.HasShape(1, streams, panels, plane.columns()) &&
              plane.row_bytes() * streams == bytes,
          "the weight's codes");
}

void CheckLossless(const Product& p, int64_t panels) {
  CheckPlane(p, p.planes[0], 8, panels);
  if (p.decoder == Decoder::kFixed) {
    CheckPlane(p, p.planes[1], 4, panels);
  } else {
    const int64_t first_tier = int64_t(p.steps) * kStep * kPanel / kTierUnitFields * kTierUnitBytes;
    Require(p.planes[1].type == Type::kU8 && p.planes[1].size() >= first_tier,
            "the weight's tiers");
    Require(p.starts.Holds(Type::kU32, panels * (kTiers + 1)), "the starts of the weight's tiers");
  }
  Require(!p.planes[2].size(), "the weight's codes");
}

void CheckCodes(const Product& p, int64_t panels) {
  int planes = 0;
  if (p.decoder >= Decoder::kBf16) {
    CheckPlane(p, p.planes[planes++], p.decoder == Decoder::kFp32 ? 32 : 16, panels);
  } else {
    for (const int width : {8, 4, 2, 1}) {
      if (p.bits & width) CheckPlane(p, p.planes[planes++], width, panels);
    }
  }
  for (; planes < 3; ++planes) Require(!p.planes[planes].size(), "the weight's codes");
}

// The type of `scale`, and how many items it has for each column.
std::pair<Type, int64_t> ScaleItems(const Product& p, int64_t blocks) {
  const int64_t super_blocks = Ceil(blocks, p.nested_blocks);
  switch (p.scale_type) {
    case ScaleType::kE4m3:
    case ScaleType::kE8m0:
      return {Type::kU8, blocks};
    case ScaleType::kBf16:
    case ScaleType::kFp16:
      return {Type::kU16, blocks};
    case ScaleType::kNested:
      return {Type::kU8, super_blocks * (2 + int64_t(p.nested_blocks))};
    case ScaleType::kNestedWithOffsets:
      return {Type::kU8, super_blocks * (4 + 2 * int64_t(p.nested_blocks))};
    case ScaleType::kNestedNibblesWithOffsets:
      return {Type::kU8, super_blocks * (4 + int64_t(p.nested_blocks))};
    case ScaleType::kFp16WithOffsets:
      return {Type::kU16, 2 * blocks};
    case ScaleType::kFp32WithOffsets:
      return {Type::kU32, 2 * blocks};
    default:
      return {Type::kU32, blocks};
  }
}

void CheckScales(const Product& p, int64_t panels) {
  const auto holds = [&](const Array& terms, Type type, int64_t items) {
    return terms.type == type && terms.HasShape(1, 1, panels, items * kPanel);
  };
  const int64_t blocks = Ceil(p.steps, p.block_steps);
  const auto [type, items] = ScaleItems(p, blocks);
  Require(p.scale_type == ScaleType::kNone ? !p.scale.size() : holds(p.scale, type, items),
          "the weight's block scales");
  Require(p.decoder != Decoder::kByteTable || !HasOffsets(p.scale_type), "the weight's offsets");
  Require(!p.zero.size() || (holds(p.zero, Type::kU8, blocks) && !HasOffsets(p.scale_type)),
          "the weight's zero points");
  Require(!p.column_scale.size() || p.column_scale.Holds(Type::kF32, panels * kPanel),
          "the weight's column scales");
}

bool HasItsTable(const Product& p) {
  if (p.decoder == Decoder::kByteTable) return p.table.Holds(Type::kU8, 16);
  if (p.decoder == Decoder::kFloatTable) return p.table.Holds(Type::kU8, 128);
  if (p.decoder == Decoder::kTable) return p.table.Holds(Type::kF32, 1 << p.bits);
  return p.table.Holds(Type::kU8, IsLossless(p) ? 32 : 0);
}

}  // namespace

void CheckOperands(const Product& p) {
  CheckActivations(p);
  CheckWeight(p);
  const int64_t norms = HasIntegerWeights(p) ? Ceil(p.out.columns(), kPanel) : 0;
  Require(p.norms.Holds(Type::kF32, norms), "the weight's norms");
}

void CheckWeight(const Product& p) {
  CheckSettings(p);
  const int64_t panels = Ceil(p.out.columns(), kPanel);
  IsLossless(p) ? CheckLossless(p, panels) : CheckCodes(p, panels);
  CheckScales(p, panels);
  Require(HasItsTable(p), "the weight's table");
  const int64_t listed = IsLossless(p) ? p.positions.size() : 0;
  Require(p.positions.Holds(Type::kU32, listed) && p.values.Holds(Type::kU16, listed),
          "the weight's side list");
}
