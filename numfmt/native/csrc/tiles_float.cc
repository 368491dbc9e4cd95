// The kernels of weights that decode to floats. The integer ones compile beside these.
#include "tiles.h"

Kernels FloatKernels(const Settings& s, Form form) {
  switch (s.decoder) {
    case Decoder::kFloats:
      return s.bits == 8 ? KernelsFor<Form::kFloats, SmallFloats<Plane<8>>>(form)
                         : KernelsFor<Form::kFloats, SmallFloats<Planes>>(form);
    case Decoder::kFloatTable:
      return KernelsFor<Form::kFloats, FloatTable>(form);
    case Decoder::kTable:
      return KernelsFor<Form::kFloats, Table>(form);
    case Decoder::kBf16:
      return KernelsFor<Form::kFloats, Dense<2, LoadBf16>>(form);
    case Decoder::kFp16:
      return KernelsFor<Form::kFloats, Dense<2, LoadFp16>>(form);
    case Decoder::kFp32:
      return KernelsFor<Form::kFloats, Dense<4, LoadFp32>>(form);
    case Decoder::kFixed:
      return KernelsFor<Form::kFloats, Lossless<Plane<4>>>(form);
    default:
      return KernelsFor<Form::kFloats, Lossless<Ranks>>(form);
  }
}
