// The kernels of weights that decode to integers.
#include <type_traits>

#include "tiles.h"

namespace {

template <Form source>
Kernels OfAnyScales(const Settings& s, Form form) {
  if (s.decoder == Decoder::kByteTable) return KernelsFor<source, ByteTable>(form);
  if (HasOffsets(s.scale_type)) {
    if (s.bits == 4) return KernelsFor<source, Integers<Plane<4>>, OffsetBlocks>(form);
    return KernelsFor<source, Integers<Planes>, OffsetBlocks>(form);
  }
  if (s.bits == 4) return KernelsFor<source, Integers<Plane<4>>>(form);
  if (s.bits == 8) return KernelsFor<source, Integers<Plane<8>>>(form);
  return KernelsFor<source, Integers<Planes>>(form);
}

// Gives one row its own kernel, if the weight has this width and one of these types of scale.
template <Form form, int Bits, ScaleType First, ScaleType Last = First>
void Specialize(const Settings& s, Kernels& kernels) {
  if (s.bits != Bits || s.scale_type < First || s.scale_type > Last) return;
  constexpr int kHigh = Bits >= 4 ? 4 : 2;
  using Source = std::conditional_t<Bits == kHigh, Plane<kHigh>, TwoPlanes<kHigh, Bits - kHigh>>;
  kernels.fused[0] = Fused<form, 1, Integers<Source>, BlocksOf<First, Last>>;
}

// One row is bound by decoding, so it has a kernel for each of GGUF's types. Having those for every
// tile would take several times as long to compile.
template <Form source>
Kernels OfBytes(const Settings& s, Form form) {
  Kernels kernels = OfAnyScales<source>(s, form);
  if (s.decoder != Decoder::kIntegers || form != source) return kernels;
  Specialize<source, 2, ScaleType::kNestedNibblesWithOffsets>(s, kernels);
  Specialize<source, 3, ScaleType::kNone, ScaleType::kNested>(s, kernels);
  Specialize<source, 4, ScaleType::kNestedWithOffsets>(s, kernels);
  Specialize<source, 5, ScaleType::kNone, ScaleType::kNested>(s, kernels);
  Specialize<source, 5, ScaleType::kNestedWithOffsets, ScaleType::kFp16WithOffsets>(s, kernels);
  Specialize<source, 6, ScaleType::kNone, ScaleType::kNested>(s, kernels);
  return kernels;
}

}  // namespace

Kernels IntegerKernels(const Settings& s, Form form) {
  if (form == Form::kQuads) return OfBytes<Form::kQuads>(s, form);
  if (form == Form::kSplitPairs) return OfBytes<Form::kSplitPairs>(s, form);
  return OfBytes<Form::kPairs>(s, form);
}
