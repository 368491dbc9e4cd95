// Rows of float32 over their root mean square, times a scale.
#include "rows.h"
#include "runtime/threads.h"

namespace {

struct Operands {
  Array x, scales, out;
};

}  // namespace

void kernels::rms_norm(const Call& call) {
  const Operands a = call.Arrays<Operands>();
  const Array &x = a.x, &scales = a.scales, &out = a.out;
  Require(x.type == Type::kF32, "a norm's input");
  Require(scales.IsFloat32OrBf16() && scales.HasShape(1, 1, 1, x.columns()), "a norm's scale");
  Require(out.Holds(Type::kF32, x.size()) && out.columns() == x.columns(), "a norm's result");
  const float epsilon = call.Settings<float>();
  ForEach(call.pool, Workers(call.pool, x.size() / 4), x.rows(), [&](int64_t row, int) {
    const Row from(x, row), scale(scales, 0), to(out, row);
    const int64_t width = x.columns();
    F32 squares = {};
    for (int64_t i = 0; i < width; i += kLanes) squares += from.Load(i) * from.Load(i);
    const float factor = 1 / std::sqrt(Sum(squares) / width + epsilon);
    for (int64_t i = 0; i < width; i += kLanes)
      to.Store(i, from.Load(i) * (factor * scale.Load(i)));
  });
}
