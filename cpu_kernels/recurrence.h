// The layers that keep a state of fixed size: short convolutions, and the gated delta rule.
#pragma once

#include "kernels.h"
#include "rowwise.h"
#include "small_products.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

// One row of a batch, and its state.
struct StateRow {
  const Recurrence& batch;
  int64_t row, begin = batch.starts[row], end = batch.starts[row + 1];

  bool is_fresh() const { return batch.lengths[row] == end - begin; }
  bool is_trial() const { return batch.is_trial[row]; }
  int64_t left_on_page(int64_t at) const { return batch.page_floats - at % batch.page_floats; }
  float* place(int64_t at) const {
    const int64_t block = batch.table[row * batch.table_width + at / batch.page_floats];
    return reinterpret_cast<float*>(batch.arena + block * batch.block_stride) + at % batch.page_floats;
  }

  void read(int64_t at, int64_t count, float* to) const {
    for (int64_t done = 0, n; done < count; done += n) {
      n = min(count - done, left_on_page(at + done));
      if (is_fresh()) memset(to + done, 0, n * sizeof(float));
      else memcpy(to + done, place(at + done), n * sizeof(float));
    }
  }
  void write(int64_t at, int64_t count, const float* from) const {
    if (is_trial()) return;
    for (int64_t done = 0, n; done < count; done += n) {
      n = min(count - done, left_on_page(at + done));
      memcpy(place(at + done), from + done, n * sizeof(float));
    }
  }
};

void convolve(const Recurrence& batch, const Convolution& job, int threads) {
  constexpr int64_t kStrip = 1024;  // channels of a task
  const int64_t strips = ceil_div(job.channels, kStrip), kept = job.taps - 1;
  parallel_for(batch.rows * strips, threads, [&](int64_t task) {
    const StateRow row{batch, task / strips};
    if (row.begin == row.end) return;
    const int64_t first = task % strips * kStrip, width = min(kStrip, job.channels - first);
    float tail[kMaxTaps][kStrip];
    for (int64_t i = 0; i < kept; ++i) row.read(i * job.channels + first, width, tail[i]);
    const auto input = [&](int64_t token) {
      return token < row.begin ? tail[kept + token - row.begin] : job.x + token * job.channels + first;
    };

    for (int64_t token = row.begin; token < row.end; ++token) {
      const float* inputs[kMaxTaps];
      for (int64_t tap = 0; tap < job.taps; ++tap) inputs[tap] = input(token - kept + tap);
      for (int64_t i = 0; i < width; i += kLanes) {
        const int64_t left = width - i, channel = first + i;
        F32 sum = job.bias ? load_up_to(job.bias + channel, left) : F32{};
        for (int64_t tap = 0; tap < job.taps; ++tap) {
          sum += load_up_to(inputs[tap] + i, left) * load_up_to(job.weight + tap * job.channels + channel, left);
        }
        store_up_to(job.out + token * job.channels + channel, job.silu ? activate(Activation::kSilu, sum) : sum, left);
      }
    }
    for (int64_t i = 0; i < kept; ++i) row.write(i * job.channels + first, width, input(row.end - kept + i));
  });
}

constexpr int kChunkTokens = 12;

INLINE void to_length(float length, const float* x, int64_t count, float* out) {
  const float factor = length / __builtin_sqrtf(dot(x, x, count) + 1e-6f);
  for (int64_t i = 0; i < count; ++i) out[i] = x[i] * factor;
}

// Takes one head through n tokens with one product from the state and one into it. What a token
// sees of those before it in the chunk comes from their keys. A chunk of one is a step of decoding.
void advance_chunk(const DeltaRule& job, int64_t head, int64_t first, int64_t n, float* state, bool updates) {
  const int64_t dk = job.key_dim, dv = job.value_dim, keys_width = job.key_heads * dk;
  const int64_t stride = 2 * keys_width + job.value_heads * dv;
  const float* given = job.qkv + first * stride + head / (job.value_heads / job.key_heads) * dk;
  const float* values = job.qkv + first * stride + 2 * keys_width + head * dv;

  alignas(64) float probes[2 * kChunkTokens * kMaxStateDim], found[2 * kChunkTokens * kMaxStateDim];
  float *q = probes, *k = probes + n * dk, *answers = found, *changes = found + n * dv;
  for (int64_t t = 0; t < n; ++t) {
    to_length(1 / __builtin_sqrtf(dk), given + t * stride, dk, q + t * dk);
    to_length(1, given + t * stride + keys_width, dk, k + t * dk);
  }
  memset(found, 0, 2 * n * dv * sizeof(float));
  add_product(probes, dk, state, dk, dv, 2 * n, found);

  float kept = 1, since[kChunkTokens], overlaps[kChunkTokens];  // what is left of the state, and of each change
  for (int64_t t = 0; t < n; ++t) {
    const int64_t at = (first + t) * job.value_heads + head;
    const float decay = exp(splat(job.log_decay[at]))[0], beta = job.beta[at];
    kept *= decay;
    for (int64_t s = 0; s < t; ++s) since[s] *= decay;
    since[t] = 1;

    float *change = changes + t * dv, *out = job.out + at * dv;
    for (int64_t i = 0; i < dv; ++i) change[i] = beta * (values[t * stride + i] - kept * change[i]);
    for (int64_t s = 0; s < t; ++s) overlaps[s] = -beta * since[s] * dot(k + t * dk, k + s * dk, dk);
    add_product(overlaps, 0, changes, t, dv, 1, change);

    for (int64_t i = 0; i < dv; ++i) out[i] = kept * answers[t * dv + i];
    for (int64_t s = 0; s <= t; ++s) overlaps[s] = since[s] * dot(q + t * dk, k + s * dk, dk);
    add_product(overlaps, 0, changes, t + 1, dv, 1, out);
  }

  if (!updates) return;
  float* columns = q;  // of the keys, as they have faded
  for (int64_t t = 0; t < n; ++t) {
    for (int64_t i = 0; i < dk; ++i) columns[i * n + t] = k[t * dk + i] * since[t];
  }
  add_product(columns, n, changes, n, dv, dk, state, kept);
}

// Takes one head through one token, when each row of its state fades at its own rate.
void advance_by_channel(const DeltaRule& job, int64_t head, int64_t token, float* state, bool updates) {
  const int64_t dk = job.key_dim, dv = job.value_dim, keys_width = job.key_heads * dk;
  const float* qkv = job.qkv + token * (2 * keys_width + job.value_heads * dv);
  const float *given = qkv + head / (job.value_heads / job.key_heads) * dk, *values = qkv + 2 * keys_width + head * dv;
  const int64_t at = token * job.value_heads + head;

  alignas(64) float q[kMaxStateDim], k[kMaxStateDim], decay[kMaxStateDim];
  alignas(64) float probes[2 * kMaxStateDim], found[2 * kMaxStateDim] = {};
  to_length(1 / __builtin_sqrtf(dk), given, dk, q);
  to_length(1, given + keys_width, dk, k);
  for (int64_t i = 0; i < dk; i += kLanes) store(decay + i, exp(load_up_to(job.log_decay + at * dk + i, dk - i)));
  for (int64_t i = 0; i < dk; ++i) probes[i] = q[i] * decay[i], probes[dk + i] = k[i] * decay[i];
  add_product(probes, dk, state, dk, dv, 2, found);

  float* change = found + dv;
  const float overlap = dot(q, k, dk);
  for (int64_t i = 0; i < dv; ++i) change[i] = job.beta[at] * (values[i] - change[i]);
  for (int64_t i = 0; i < dv; ++i) job.out[at * dv + i] = found[i] + overlap * change[i];
  for (int64_t row = 0; updates && row < dk; ++row, state += dv) {
    for (int64_t i = 0; i < dv; ++i) state[i] = state[i] * decay[row] + k[row] * change[i];
  }
}

void delta_rule(const Recurrence& batch, const DeltaRule& job, int threads) {
  const int64_t size = job.key_dim * job.value_dim, chunk = job.decays_by_channel ? 1 : kChunkTokens;
  parallel_for(batch.rows * job.value_heads, threads, [&](int64_t task) {
    const StateRow row{batch, task % batch.rows};
    if (row.begin == row.end) return;
    const int64_t head = task / batch.rows;
    const bool changes_state = !row.is_trial() || row.is_fresh() || row.end - row.begin > chunk;
    const bool in_place = row.left_on_page(head * size) >= size && !(row.is_trial() && changes_state);
    alignas(64) float copy[kMaxStateDim * kMaxStateDim];
    float* state = in_place ? row.place(head * size) : copy;
    if (!in_place || row.is_fresh()) row.read(head * size, size, state);
    for (int64_t token = row.begin; token < row.end; token += chunk) {
      if (job.decays_by_channel) advance_by_channel(job, head, token, state, changes_state);
      else advance_chunk(job, head, token, min(chunk, row.end - token), state, changes_state);
    }
    if (!in_place) row.write(head * size, size, state);
  });
}

}  // namespace
}  // namespace jaxinfer
