// From logits to a token, as jaxinfer/ops/reference_sampling.py defines it.
#pragma once

#include <cstdlib>

#include "kernels.h"
#include "simd.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

constexpr int kStrip = 256;  // arrays of weights are whole strips, ending in zeros
constexpr int32_t kNotFinite = -1;

INLINE F32 load_logits(const float* from, int64_t count) {
  if (count >= kLanes) return load<F32>(from);
  return lane_numbers() < int32_t(count) ? load_up_to(from, max<int64_t>(count, 0)) : splat(-kInfinity);
}

int32_t likeliest(const float* logits, int64_t count) {
  F32 peaks = splat(-kInfinity);
  I32 places{}, nans{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 value = load_logits(logits + i, count - i);
    places = value > peaks ? splat(int32_t(i)) : places;
    peaks = max(value, peaks);
    nans |= value != value;
  }
  const float peak = max_lane(peaks);
  if (sum_lanes(nans) != 0 || peak == kInfinity || peak == -kInfinity) return kNotFinite;
  return fold(peaks == peak ? places + lane_numbers() : splat(INT32_MAX), min<I32>);
}

// The number of the weights that reach `threshold`, or their sum.
template <bool Counting> float worth_from(const float* weights, int64_t count, float threshold) {
  F32 sums[4] = {};
  for (int64_t i = 0; i < count; i += 4 * kLanes) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const F32 weight = load<F32>(weights + i + j * kLanes);
      sums[j] += weight >= threshold ? (Counting ? splat(1.f) : weight) : F32{};
    }
  }
  return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// The highest threshold at which the weights are worth `needed`, found a bit at a time.
template <bool Counting>
float threshold_for(const float* weights, int64_t count, float needed, float* spare) {
  const auto value = [](uint32_t bits) { return load<float>(&bits); };
  uint32_t threshold = 0;
  float above = 0;
  for (uint32_t bit = 1 << 29; bit > 0; bit /= 2) {
    if (above + worth_from<Counting>(weights, count, value(threshold | bit)) >= needed) threshold |= bit;
    if (bit == 1 << 20) {  // few weights are left in doubt, so go on with just those
      const float low = value(threshold), high = value(threshold + bit);
      int64_t kept = 0;
      for (int64_t i = 0; i < count; i += kLanes) {
        const F32 some = load<F32>(weights + i);
        if (sum_lanes((some >= low) & (some < high)) == 0) continue;
        for (int64_t j = i; j < i + kLanes; ++j) {
          spare[kept] = weights[j];
          kept += (weights[j] >= low) & (weights[j] < high);
        }
      }
      above = worth_from<Counting>(weights, count, high);
      while (kept % kStrip) spare[kept++] = 0;
      weights = spare, count = kept;
    }
  }
  return min(value(threshold), 1.f);
}

// The last index of positive weight that starts at or before the uniform's share of the sum.
int64_t pick(const float* weights, int64_t count, float threshold, float uniform) {
  double total = 0, before = 0;
  for (int64_t i = 0; i < count; ++i) total += weights[i] >= threshold ? weights[i] : 0;
  int64_t picked = 0;
  for (int64_t i = 0; i < count && before <= uniform * total; ++i) {
    if (weights[i] >= threshold && weights[i] > 0) picked = i, before += weights[i];
  }
  return picked;
}

int32_t draw_token(const float* logits, int64_t vocabulary, const Draw& how) {
  if (how.forced >= 0) return how.forced;
  const int32_t best = likeliest(logits, vocabulary);
  if (best == kNotFinite || how.temperature == 0) return best;

  const int64_t strips = ceil_div(vocabulary, kStrip), count = strips * kStrip;
  float* weights = (float*)aligned_alloc(64, 2 * count * sizeof(float));
  if (!weights) return kNotFinite;
  float* spare = weights + count;
  const float peak = logits[best], coldness = 1 / max(how.temperature, 1e-30f);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(weights + i, exp((load_logits(logits + i, vocabulary - i) - peak) * coldness));
  }

  float threshold = how.top_k > 0 ? threshold_for<true>(weights, count, how.top_k, spare) : 0;
  if (how.top_p < 1) {
    const float mass = how.top_p * worth_from<false>(weights, count, threshold);
    threshold = max(threshold, threshold_for<false>(weights, count, mass, spare));
  }
  threshold = max(threshold, how.min_p);

  for (int64_t i = 0; i < strips; ++i) spare[i] = worth_from<false>(weights + i * kStrip, kStrip, threshold);
  const int64_t first = pick(spare, strips, 0, how.strip_uniform) * kStrip;
  const int64_t token = first + pick(weights + first, kStrip, threshold, how.token_uniform);
  free(weights);
  return token;
}

void draw(const float* logits, int64_t vocabulary, const Draw* draws, int64_t rows, int32_t* tokens,
          int threads) {
  parallel_for(rows, threads, [&](int64_t row) {
    tokens[row] = draw_token(logits + row * vocabulary, vocabulary, draws[row]);
  });
}

}  // namespace
}  // namespace jaxinfer
