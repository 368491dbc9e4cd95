// The kernels of weights that decode to integers.
#include "tiles.h"

namespace {

template <class Weights>
Kernels OfBytes(Form form) {
  return form == Form::kQuads ? KernelsFor<Form::kQuads, Weights>(form)
                              : KernelsFor<Form::kPairs, Weights>(form);
}

}  // namespace

Kernels IntegerKernels(const Settings& s, Form form) {
  if (s.decoder == Decoder::kByteTable) return OfBytes<ByteTable>(form);
  if (s.bits == 4) return OfBytes<Integers<Plane<4>>>(form);
  return s.bits == 8 ? OfBytes<Integers<Plane<8>>>(form) : OfBytes<Integers<Planes>>(form);
}
