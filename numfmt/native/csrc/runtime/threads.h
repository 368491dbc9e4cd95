// Loops over the caller's thread pool.
#pragma once

#include "runtime/call.h"

// How many threads to use for about this many cycles of work.
int Workers(Pool& pool, double cycles);

void ForEach(Pool& pool, int workers, int64_t count, void (*body)(const void*, int64_t, int),
             const void* context);

// Calls body(index, worker) for each index under `count`. Calls with one `worker` never overlap.
template <class Body>
void ForEach(Pool& pool, int workers, int64_t count, const Body& body) {
  const auto call = [](const void* context, int64_t index, int worker) {
    (*static_cast<const Body*>(context))(index, worker);
  };
  ForEach(pool, workers, count, call, &body);
}
