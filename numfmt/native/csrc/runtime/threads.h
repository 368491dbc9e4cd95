// Loops over the caller's thread pool.
#pragma once

#include "runtime/call.h"
#include "runtime/prefetch.h"

// How many threads to use for about this many cycles of work.
int Workers(Pool& pool, double cycles);

struct Tasks {
  void (*body)(const void* context, int64_t index, int worker);
  const void* context;
  Streams streams;
};

void ForEach(Pool& pool, int workers, int64_t count, const Tasks& tasks);

// Calls body(index, worker) for each index under `count`. Calls with one `worker` never overlap.
// A loop that waits for memory may name the streams that its tasks read in order.
template <class Body>
void ForEach(Pool& pool, int workers, int64_t count, const Body& body,
             const Streams& streams = {}) {
  const auto call = [](const void* context, int64_t index, int worker) {
    (*static_cast<const Body*>(context))(index, worker);
  };
  ForEach(pool, workers, count, Tasks{call, &body, streams});
}
