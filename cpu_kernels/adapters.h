// Low-rank adapters, of which each token may have its own.
#pragma once

#include "kernels.h"
#include "small_products.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

void adapt(const Adaptation& job, int threads) {
  constexpr int64_t kTokens = 6;  // of a task. Neighbours with one adapter share its reading
  parallel_for(ceil_div(job.tokens, kTokens), threads, [&](int64_t task) {
    const int64_t end = min(job.tokens, (task + 1) * kTokens);
    for (int64_t first = task * kTokens, n; first < end; first += n) {
      const int32_t slot = job.slots[first];
      for (n = 1; first + n < end && job.slots[first + n] == slot;) ++n;
      if (slot < 0) continue;
      const float *down = job.bank + slot * job.slot_floats + 1, *up = down + job.rank * job.columns;
      const int64_t used = down[-1];
      float low[kTokens * kMaxRank];
      for (int64_t r = 0; r < used; ++r) {
        for (int64_t t = 0; t < n; ++t) {
          low[t * used + r] = dot(job.x + (first + t) * job.columns, down + r * job.columns, job.columns);
        }
      }
      if (used > 0) add_product(low, used, up, used, job.rows, n, job.out + first * job.rows);
    }
  });
}

}  // namespace
}  // namespace jaxinfer
