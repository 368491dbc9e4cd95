// Rows of float32 over their root mean square, times a scale.
#include "rows.h"
#include "runtime/threads.h"

void kernels::rms_norm(const Call& call) {
  const Array x = call.arrays[0], scales = call.arrays[1], out = call.arrays[2];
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
