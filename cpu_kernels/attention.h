// Attention over a paged cache: store the new keys and values, then an online softmax that
// walks each row's pages. Slots that a row has not written may hold anything.
#pragma once

#include <cstdlib>

#include "kernels.h"
#include "kv_formats.h"
#include "simd.h"
#include "small_products.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

// Queries that share one pass over a KV head's pages: some tokens times the heads of its group.
constexpr int kTaskQueries = 48;
// A context is summed in segments, which several threads share when the tiles are few. They are
// always cut and merged alike, so a result depends on neither the batch nor the thread count.
constexpr int kSegmentPages = 4, kSegmentTokens = kSegmentPages * kPageTokens;
constexpr float kNoPeak = -1e30f;

template <class Keys, class Values> struct PagedAttention {
  const Attention& job;

  struct Tile {
    int64_t row, head, count;
    int64_t offsets[kTaskQueries];                     // of each query, in q and out
    int64_t begins[kTaskQueries], ends[kTaskQueries];  // of the positions that it sees

    int64_t end() const { return ends[count - 1]; }
    bool sees(int64_t segment) const {
      return segment >= begins[0] / kSegmentTokens && segment * kSegmentTokens < end();
    }
  };

  void run(int threads) const {
    if (job.k) store_all(threads);
    if (job.q) job.scores ? score_all(threads) : attend_all(threads);
  }

  // A task stores a page's worth of one head, so threads seldom write to one cache line.
  void store_all(int threads) const {
    const int64_t tokens = job.starts[job.rows], spans = ceil_div(tokens, kPageTokens);
    parallel_for(job.kv_heads * spans, tokens > 8 ? threads : 1, [&](int64_t task) {
      const int64_t first = task % spans * kPageTokens;
      store_tokens(task / spans, first, min(tokens, first + kPageTokens));
    });
  }

  void score_all(int threads) const {
    const int64_t tiles = tile_count(), dim = job.head_dim, width = job.table_width * kPageTokens;
    parallel_for(job.kv_heads * tiles, threads, [&](int64_t task) {
      alignas(64) float q[kTaskQueries * kMaxHeadDim];
      alignas(64) float scores[kTaskQueries * kPageTokens], decoded[kPageTokens * kMaxHeadDim];
      const Tile tile = find_tile(task, tiles);
      load_queries(tile, q);
      for (int64_t page = 0; page * kPageTokens < tile.end(); ++page) {
        score_page(tile, page, q, decoded, scores);
        for (int64_t i = 0; i < tile.count; ++i) {
          memcpy(job.out + tile.offsets[i] / dim * width + page * kPageTokens,
                 scores + i * kPageTokens, kPageTokens * sizeof(float));
        }
      }
    });
  }

  void attend_all(int threads) const {
    const int64_t tiles = tile_count();
    int64_t height = 0, longest = 0;
    for (int64_t row = 0; row < job.rows; ++row) {
      height = max(height, min<int64_t>(queries(row), kTaskQueries));
      if (queries(row) > 0) longest = max<int64_t>(longest, job.lengths[row]);
    }
    const int64_t tasks = job.kv_heads * tiles, segments = ceil_div(longest, kSegmentTokens);
    const int64_t size = height * (job.head_dim + 2);
    const bool shared = threads > 1 && segments > 1 && tasks < 4 * threads;
    float* parts = shared ? (float*)malloc(tasks * segments * size * sizeof(float)) : nullptr;
    if (parts) {
      parallel_for(tasks * segments, threads, [&](int64_t task) {
        const Tile tile = find_tile(task / segments, tiles);
        if (tile.sees(task % segments)) attend_segment(tile, task % segments, parts + task * size);
      });
    }
    parallel_for(tasks, threads, [&](int64_t task) {
      alignas(64) float own[kTaskQueries * (kMaxHeadDim + 2)];
      const Tile tile = find_tile(task, tiles);
      merge_segments(tile, [&](int64_t segment) {
        if (!parts) attend_segment(tile, segment, own);
        return parts ? parts + (task * segments + segment) * size : own;
      });
    });
    free(parts);
  }

  int64_t group() const { return job.heads / job.kv_heads; }
  int64_t queries(int64_t row) const { return (job.starts[row + 1] - job.starts[row]) * group(); }
  int64_t tile_count() const {
    int64_t tiles = 0;
    for (int64_t row = 0; row < job.rows; ++row) tiles += ceil_div(queries(row), kTaskQueries);
    return tiles;
  }
  int64_t position(int64_t row, int64_t token) const {
    return job.lengths[row] - (job.starts[row + 1] - token);
  }
  uint8_t* keys(int64_t row, int64_t page, int64_t head) const {
    const int64_t block = job.table[row * job.table_width + page];
    return static_cast<uint8_t*>(job.arena) + block * job.block_stride + head * job.page_bytes;
  }
  uint8_t* values(int64_t row, int64_t page, int64_t head) const {
    return keys(row, page, head) + Keys::bytes(job.head_dim);
  }

  void store_tokens(int64_t head, int64_t token, int64_t end) const {
    const int64_t dim = job.head_dim;
    for (int64_t row = 0; token < end; ++token) {
      while (token >= job.starts[row + 1]) ++row;
      const int64_t page = position(row, token) / kPageTokens;
      const int64_t slot = position(row, token) % kPageTokens;
      const int64_t from = (token * job.kv_heads + head) * dim;
      Keys::write(keys(row, page, head), slot, job.k + from, dim);
      Values::write(values(row, page, head), slot, job.v + from, dim);
    }
  }

  Tile find_tile(int64_t task, int64_t tiles) const {
    Tile tile;
    tile.row = 0, tile.head = task / tiles;
    int64_t nth = task % tiles;
    for (int64_t n; nth >= (n = ceil_div(queries(tile.row), kTaskQueries)); ++tile.row) nth -= n;
    const int64_t first = nth * kTaskQueries;
    tile.count = min<int64_t>(kTaskQueries, queries(tile.row) - first);
    for (int64_t i = 0; i < tile.count; ++i) {
      const int64_t token = job.starts[tile.row] + (first + i) / group();
      const int64_t head = tile.head * group() + (first + i) % group();
      tile.offsets[i] = (token * job.heads + head) * job.head_dim;
      const int64_t next = position(tile.row, token) + 1;
      tile.ends[i] = job.causal ? next : job.lengths[tile.row];
      tile.begins[i] = job.window > 0 ? max<int64_t>(0, next - job.window) : 0;
    }
    return tile;
  }

  INLINE void load_queries(const Tile& tile, float* q) const {
    const int64_t dim = job.head_dim;
    for (int64_t i = 0; i < tile.count; ++i) {
      for (int64_t d = 0; d < dim; ++d) q[i * dim + d] = job.q[tile.offsets[i] + d] * job.scale;
      if (Keys::kRotated) hadamard(q + i * dim, dim);
    }
  }

  INLINE void score_page(const Tile& tile, int64_t page, const float* q, float* decoded, float* scores) const {
    const int64_t dim = job.head_dim;
    memset(scores, 0, tile.count * kPageTokens * sizeof(float));
    add_product(q, dim, Keys::read(keys(tile.row, page, tile.head), dim, decoded), dim, kPageTokens,
                tile.count, scores);
    if (job.soft_cap > 0) cap(scores, tile.count * kPageTokens, job.soft_cap);
  }

  // Writes each query's weighted sum of values, then their peak scores, then their total weights.
  void attend_segment(const Tile& tile, int64_t segment, float* sums) const {
    const int64_t dim = job.head_dim, count = tile.count;
    alignas(64) float q[kTaskQueries * kMaxHeadDim];
    alignas(64) float scores[kTaskQueries * kPageTokens], decoded[kPageTokens * kMaxHeadDim];
    float* peaks = sums + count * dim;
    F32 totals[kTaskQueries];
    for (int64_t i = 0; i < count; ++i) peaks[i] = kNoPeak, totals[i] = F32{};
    load_queries(tile, q);
    memset(sums, 0, count * dim * sizeof(float));

    const int64_t last = min((segment + 1) * kSegmentPages, ceil_div(tile.end(), kPageTokens));
    for (int64_t page = max(segment * kSegmentPages, tile.begins[0] / kPageTokens); page < last; ++page) {
      const int64_t base = page * kPageTokens;
      score_page(tile, page, q, decoded, scores);
      for (int64_t i = 0; i < count; ++i) {
        const float shrink = soften(scores + i * kPageTokens, tile.begins[i] - base,
                                    tile.ends[i] - base, peaks[i], totals[i]);
        if (shrink != 1) for (int64_t d = 0; d < dim; ++d) sums[i * dim + d] *= shrink;
      }
      add_product(scores, kPageTokens, Values::read(values(tile.row, page, tile.head), dim, decoded),
                  min<int64_t>(kPageTokens, tile.end() - base), dim, count, sums);
    }
    for (int64_t i = 0; i < count; ++i) peaks[count + i] = sum_lanes(totals[i]);
  }

  // `part_of(segment)` gives what attend_segment writes.
  template <class Parts> void merge_segments(const Tile& tile, const Parts& part_of) const {
    const int64_t dim = job.head_dim, count = tile.count;
    float peaks[kTaskQueries], totals[kTaskQueries];
    for (int64_t i = 0; i < count; ++i) {
      peaks[i] = kNoPeak, totals[i] = 0;
      memset(job.out + tile.offsets[i], 0, dim * sizeof(float));
    }
    for (int64_t segment = tile.begins[0] / kSegmentTokens; tile.sees(segment); ++segment) {
      const float* part = part_of(segment);
      for (int64_t i = 0; i < count; ++i) {
        const float peak = part[count * dim + i], raised = max(peaks[i], peak);
        const F32 factors = exp(F32{peaks[i], peak} - raised);
        const float ours = factors[0], theirs = factors[1];
        float* out = job.out + tile.offsets[i];
        for (int64_t d = 0; d < dim; ++d) out[d] = out[d] * ours + part[i * dim + d] * theirs;
        totals[i] = totals[i] * ours + part[count * (dim + 1) + i] * theirs;
        peaks[i] = raised;
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      float* out = job.out + tile.offsets[i];
      const float inverse = 1 / totals[i];
      if (Values::kRotated) hadamard(out, dim);
      for (int64_t d = 0; d < dim; ++d) out[d] *= inverse;
    }
  }

  // limit * tanh(score / limit)
  static void cap(float* scores, int64_t count, float limit) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(scores + i, limit - 2 * limit / (exp(load<F32>(scores + i) * (2 / limit)) + 1.f));
    }
  }

  // Turns one page of scores into weights, zero outside [begin, end), and updates the running peak
  // and total. Returns the factor by which earlier pages' weights shrink under the new peak.
  static INLINE float soften(float* scores, int32_t begin, int32_t end, float& peak, F32& total) {
    constexpr int kVectors = kPageTokens / kLanes;
    F32 seen[kVectors], peaks = splat(peak);
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const I32 slot = lane_numbers() + i * kLanes;
      const U32 within = (U32)(slot - begin);
      seen[i] = within < uint32_t(end - begin) ? load<F32>(scores + i * kLanes) : splat(-kInfinity);
      peaks = max(peaks, seen[i]);
    }
    const float raised = max_lane(peaks), shrink = raised > peak ? exp(splat(peak - raised))[0] : 1;
    peak = raised;
    total *= shrink;
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const F32 weights = exp(seen[i] - raised);
      total += weights;
      store(scores + i * kLanes, weights);
    }
    return shrink;
  }
};

template <template <class, class> class Kernel, Order keys> void run_in_format(const Attention& job, int threads) {
  const auto floats = [&](auto element) {
    Kernel<FloatPage<decltype(element), keys>, FloatPage<decltype(element), kByToken>>{job}.run(threads);
  };
  const auto codes = [&](auto key, auto value) {
    using Values = QuantizedPage<decltype(value), kByToken, /*Rotated=*/decltype(value)::kBits == 4>;
    Kernel<QuantizedPage<decltype(key), keys, true>, Values>{job}.run(threads);
  };
  switch (job.format) {
    case KVFormat::kFloat32: return floats(float{});
    case KVFormat::kBFloat16: return floats(uint16_t{});
    case KVFormat::kInt8: return codes(Int8KV{}, Int8KV{});
    case KVFormat::kFloat8: return codes(Float8KV{}, Float8KV{});
    case KVFormat::kK8V4: return codes(Float8KV{}, NVFP4KV{});
    case KVFormat::kNVFP4: return codes(NVFP4KV{}, NVFP4KV{});
  }
}

}  // namespace
}  // namespace jaxinfer
