// Attention in which each token names the positions that it sees. Keys then lie token by token, as
// values do, so that a query touches no memory but theirs.
#pragma once

#include "attention.h"

namespace jaxinfer {
namespace {

template <class Keys, class Values> struct SparseAttention : PagedAttention<Keys, Values> {
  using PagedAttention<Keys, Values>::job;
  static constexpr int kQueries = 16, kSpan = 32;  // heads of a task, and positions taken at once
  static constexpr int kKeys = 0, kValues = 1;

  void run(int threads) const {
    if (job.k) this->store_all(threads);
    if (!job.q) return;
    const int64_t group = this->group(), tiles = ceil_div(group, kQueries);
    parallel_for(job.starts[job.rows] * job.kv_heads * tiles, threads, [&](int64_t task) {
      const int64_t first = task % tiles * kQueries, head = task / tiles % job.kv_heads;
      attend(task / tiles / job.kv_heads, head, head * group + first, min<int64_t>(kQueries, group - first));
    });
  }

  // A vector holds one position's scores for several heads.
  void attend(int64_t token, int64_t head, int64_t first_query, int64_t count) const {
    const int64_t dim = job.head_dim, halves = job.latent ? 2 : 1;
    const int64_t offset = (token * job.heads + first_query) * halves * dim;
    const int64_t width = ceil_div(count, kLanes) * kLanes, first_summed = job.latent ? kKeys : kValues;
    const bool is_rotated[] = {Keys::kRotated, Values::kRotated};
    int64_t row = 0;
    while (token >= job.starts[row + 1]) ++row;

    alignas(64) float q[2][kMaxHeadDim * kQueries], sums[2][kQueries * kMaxHeadDim], held[2][kSpan * kMaxHeadDim];
    alignas(64) float scores[kSpan * kQueries], weights[kQueries * kSpan];
    float peaks[kQueries], totals[kQueries] = {};
    for (float& peak : peaks) peak = kNoPeak;
    for (int64_t half = 0; half < halves; ++half) {
      memset(q[half], 0, dim * width * sizeof(float));
      memset(sums[first_summed + half], 0, count * dim * sizeof(float));
      for (int64_t i = 0; i < count; ++i) {
        memcpy(held[0], job.q + offset + (i * halves + half) * dim, dim * sizeof(float));
        if (is_rotated[half]) hadamard(held[0], dim);
        for (int64_t d = 0; d < dim; ++d) q[half][d * width + i] = held[0][d] * job.scale;
      }
    }

    const int32_t *next = job.positions + token * job.most_positions, *end = next + job.most_positions;
    while (next < end && *next >= 0) {
      int64_t n = 0;
      for (; n < kSpan && next < end && *next >= 0; ++n, ++next) {
        const int64_t page = *next / kPageTokens, slot = *next % kPageTokens;
        Keys::read_token(this->keys(row, page, head), slot, dim, held[kKeys] + n * dim);
        Values::read_token(this->values(row, page, head), slot, dim, held[kValues] + n * dim);
      }
      memset(scores, 0, n * width * sizeof(float));
      for (int64_t half = 0; half < halves; ++half) add_product(held[half], dim, q[half], dim, width, n, scores);

      float shrinks[kQueries];
      for (int64_t i = 0; i < width; i += kLanes) {
        F32 raised = load<F32>(peaks + i);
        for (int64_t s = 0; s < n; ++s) raised = max(raised, load<F32>(scores + s * width + i));
        const F32 shrink = exp(load<F32>(peaks + i) - raised);
        F32 total = load<F32>(totals + i) * shrink;
        for (int64_t s = 0; s < n; ++s) {
          const F32 weight = exp(load<F32>(scores + s * width + i) - raised);
          for (int lane = 0; lane < kLanes; ++lane) weights[(i + lane) * kSpan + s] = weight[lane];
          total += weight;
        }
        store(peaks + i, raised), store(totals + i, total), store(shrinks + i, shrink);
      }
      for (int64_t half = first_summed; half <= kValues; ++half) {
        for (int64_t i = 0; i < count; ++i) {
          if (shrinks[i] != 1) for (int64_t d = 0; d < dim; ++d) sums[half][i * dim + d] *= shrinks[i];
        }
        add_product(weights, kSpan, held[half], n, dim, count, sums[half]);
      }
    }

    float* out = job.out + offset;
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t half = first_summed; half <= kValues; ++half, out += dim) {
        for (int64_t d = 0; d < dim; ++d) out[d] = sums[half][i * dim + d] / totals[i];
        if (is_rotated[half]) hadamard(out, dim);
      }
    }
  }
};

void attend(const Attention& job, int threads) {
  job.sparse ? run_in_format<SparseAttention, kByToken>(job, threads) : run_in_format<PagedAttention, kByDim>(job, threads);
}

}  // namespace
}  // namespace jaxinfer
