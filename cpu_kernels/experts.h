// Mixtures of experts: choosing them, and a grouped product that reads only those chosen.
#pragma once

#include "kernels.h"
#include "matmul.h"
#include "rowwise.h"

namespace jaxinfer {
namespace {

// The lower id wins a tie. Scores that are NaN give shares that are, and ids in range.
void route(const float* all, int64_t tokens, int64_t experts, int64_t chosen, bool normalize,
           int32_t* all_ids, float* all_shares, int threads) {
  for_each_row(tokens, experts, threads, [=](int64_t token) {
    const float* scores = all + token * experts;
    int32_t* ids = all_ids + token * chosen;
    float* shares = all_shares + token * chosen;
    for (int32_t expert = 0; expert < experts; ++expert) {
      int64_t rank = min<int64_t>(expert, chosen);
      for (; rank > 0 && scores[expert] > scores[ids[rank - 1]]; --rank) {
        if (rank < chosen) ids[rank] = ids[rank - 1];
      }
      if (rank < chosen) ids[rank] = expert;
    }
    const float peak = scores[ids[0]];
    float total = 0;
    for (int64_t i = 0; i < chosen; ++i) total += shares[i] = exp(splat(scores[ids[i]] - peak))[0];
    if (!normalize) {
      F32 sums{};
      for (int64_t i = 0; i < experts; i += kLanes) {
        const F32 terms = exp(load_up_to(scores + i, experts - i) - peak);
        sums += lane_numbers() < int32_t(experts - i) ? terms : F32{};
      }
      total = sum_lanes(sums);
    }
    for (int64_t i = 0; i < chosen; ++i) shares[i] /= total;
  });
}

// Gives each pair its place among those sorted by expert, and returns the number of spans.
// Pairs that name no expert come last, and are in no span.
int64_t sort_by_expert(const Mixture& job, int32_t* next, int32_t* places, Span* spans) {
  const int64_t pairs = job.tokens * job.chosen;
  memset(next, 0, (job.experts + 1) * sizeof *next);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (job.ids[pair] < job.experts) ++next[job.ids[pair] + 1];
  }
  int64_t count = 0;
  for (int32_t expert = 0; expert < job.experts; ++expert) {
    const int32_t end = next[expert + 1] += next[expert];
    for (int32_t at = next[expert]; at < end; at += kTaskTokens) {
      spans[count++] = {at, min(end, at + kTaskTokens), expert};
    }
  }
  for (int64_t pair = 0; pair < pairs; ++pair) places[pair] = next[job.ids[pair]]++;
  return count;
}

void mix_experts(const Mixture& job, int threads) {
  const int64_t pairs = job.tokens * job.chosen, hidden = job.down.rows, inner = job.up.rows;
  int32_t* places = job.indices;
  Span* spans = reinterpret_cast<Span*>(places + pairs);
  const int64_t span_count = sort_by_expert(job, places + 4 * pairs, places, spans);
  const int64_t named = span_count ? spans[span_count - 1].end : 0;

  float *sorted = job.wide, *gates = sorted + pairs * hidden, *ups = gates + pairs * inner;
  for_each_row(pairs, hidden / 4, threads, [&](int64_t pair) {
    memcpy(sorted + places[pair] * hidden, job.x + pair / job.chosen * hidden, hidden * sizeof(float));
  });
  const auto rounding = [&](int64_t columns) { return columns % 32 ? nullptr : job.rounded; };
  project({sorted, named, hidden, rounding(hidden), {{job.gate, gates}, {job.up, ups}}, 2, spans, span_count}, threads);
  if (const float limit = job.limit) {
    for_each_row(named, inner, threads, [=](int64_t row) {
      for (int64_t i = row * inner; i < (row + 1) * inner; ++i) {
        if (gates[i] > limit) gates[i] = limit;
        if (ups[i] > limit || ups[i] < -limit) ups[i] = __builtin_copysignf(limit, ups[i]);
      }
    });
  }
  gate(job.activation, gates, ups, named, inner, ups, threads);
  project({ups, named, inner, rounding(inner), {{job.down, sorted}}, 1, spans, span_count}, threads);

  for_each_row(job.tokens, hidden, threads, [&](int64_t token) {
    float* out = job.out + token * hidden;
    memset(out, 0, hidden * sizeof(float));
    for (int64_t pair = token * job.chosen; pair < (token + 1) * job.chosen; ++pair) {
      if (places[pair] >= named) continue;
      const float share = job.shares[pair], *result = sorted + places[pair] * hidden;
      for (int64_t i = 0; i < hidden; ++i) out[i] += share * result[i];
    }
  });
}

}  // namespace
}  // namespace jaxinfer
