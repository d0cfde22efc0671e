// The small operations between products. XLA could fuse these itself, but it would work on a
// bucket's padding too, and compile each one anew for every layer and bucket.
#pragma once

#include "simd.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

template <class Row> void for_each_row(int64_t rows, int64_t width, int threads, const Row& use) {
  const int64_t span = ceil_div(8192, width);
  parallel_for(ceil_div(rows, span), threads, [&](int64_t task) {
    for (int64_t row = task * span; row < min(rows, (task + 1) * span); ++row) use(row);
  });
}

void rms_norm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width,
              float* out, int threads) {
  for_each_row(rows, width, threads, [=](int64_t row) {
    const int64_t at = row * width;
    F32 squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      const F32 value = load_up_to(x + at + i, width - i);
      squares += value * value;
    }
    const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
    for (int64_t i = 0; i < width; ++i) out[at + i] = x[at + i] * factor * weight[i];
  });
}

INLINE F32 sigmoid(F32 x) { return 1.f / (1.f + exp(-x)); }

INLINE F32 activate(Activation activation, F32 x) {
  if (activation == Activation::kSigmoid) return sigmoid(x);
  // GELU's tanh form, as (1 + tanh(y)) / 2 is sigmoid(2y).
  const F32 y = activation == Activation::kGelu ? 1.5957691216f * (x + 0.044715f * x * x * x) : x;
  return x / (1.f + exp(-y));
}

void gate(Activation activation, const float* gate, const float* up, int64_t rows, int64_t width,
          float* out, int threads) {
  for_each_row(rows, width, threads, [=](int64_t row) {
    for (int64_t i = row * width, end = i + width; i < end; i += kLanes) {
      const F32 opened = activate(activation, load_up_to(gate + i, end - i));
      store_up_to(out + i, opened * load_up_to(up + i, end - i), end - i);
    }
  });
}

void rotate(const float* x, const float* cos, const float* sin, int64_t tokens, int64_t heads,
            int64_t head_dim, float* out, int threads) {
  const int64_t half = head_dim / 2;
  for_each_row(tokens * heads, head_dim, threads, [=](int64_t row) {
    const int64_t at = row * head_dim, angle = row / heads * half;
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const F32 a = load_up_to(x + at + i, left), b = load_up_to(x + at + half + i, left);
      const F32 c = load_up_to(cos + angle + i, left), s = load_up_to(sin + angle + i, left);
      store_up_to(out + at + i, a * c - b * s, left);
      store_up_to(out + at + half + i, b * c + a * s, left);
    }
  });
}

}  // namespace
}  // namespace jaxinfer
