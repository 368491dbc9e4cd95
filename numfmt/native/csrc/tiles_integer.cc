// The kernels of weights that decode to integers.
#include "tiles.h"

namespace {

template <class Weights>
Kernels OfBytes(Form form) {
  return form == Form::kQuads ? KernelsFor<Form::kQuads, Weights>(form)
                              : KernelsFor<Form::kPairs, Weights>(form);
}

// One row is bound by decoding, so only it gets a decoder for each width. Doing that for every
// tile would triple the time that this file takes to compile.
template <class Source>
Kernels OfPlanes(Form form) {
  Kernels kernels = OfBytes<Integers<Planes>>(form);
  if (form == Form::kPairs) kernels.fused[0] = Fused<Form::kPairs, 1, Integers<Source>>;
  if (form == Form::kQuads) kernels.fused[0] = Fused<Form::kQuads, 1, Integers<Source>>;
  return kernels;
}

}  // namespace

Kernels IntegerKernels(const Settings& s, Form form) {
  if (s.decoder == Decoder::kByteTable) return OfBytes<ByteTable>(form);
  switch (s.bits) {
    case 2:
      return OfPlanes<Plane<2>>(form);
    case 3:
      return OfPlanes<TwoPlanes<2, 1>>(form);
    case 4:
      return OfBytes<Integers<Plane<4>>>(form);
    case 5:
      return OfPlanes<TwoPlanes<4, 1>>(form);
    case 6:
      return OfPlanes<TwoPlanes<4, 2>>(form);
    case 8:
      return OfBytes<Integers<Plane<8>>>(form);
    default:
      return OfBytes<Integers<Planes>>(form);
  }
}
