// Products with weight matrices, and reading rows out of them.
#pragma once

#include "byte_dots.h"
#include "formats.h"
#include "kernels.h"
#include "thread_pool.h"

namespace jaxinfer {
namespace {

// A task multiplies one band: four panels, one from each quarter of the matrix. Consecutive bands
// then continue four long streams, and one core needs several streams to draw its full bandwidth.
constexpr int kBandPanels = 4;
constexpr int kTaskTokens = 48;  // which stay in a core's cache while it goes through the bands
constexpr int kPrefetchBytes = 4096;  // into L2: on Zen 4, prefetching into L1 costs a fifth

INLINE void round_chunk(const float* x, ActivationChunk& chunk) {
  F32 largest{}, finite{};
  UNROLL for (int i = 0; i < 32; i += kLanes) {
    const F32 value = load<F32>(x + i);
    largest = max(largest, max(value, -value));
    finite += value * 0.f;  // carries a NaN or an infinity into the scale
  }
  const float scale = max_lane(largest) / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
  I32 halves[2] = {};
  UNROLL for (int i = 0; i < 32; i += kLanes) {
    const I32 codes = round_to_int(load<F32>(x + i) * inverse);
    store(chunk.codes + i, __builtin_convertvector(codes, NarrowI8));
    halves[i / 16] -= codes;
  }
  chunk.scale = scale + sum_lanes(finite);
  chunk.negated_sum[0] = sum_lanes(halves[0]);
  chunk.negated_sum[1] = sum_lanes(halves[1]);
  chunk.negated_sum[2] = chunk.negated_sum[0] + chunk.negated_sum[1];
  chunk.sum = -scale * chunk.negated_sum[2];
}

template <int Bytes, int Panels>
INLINE void prefetch(const uint8_t* const (&blocks)[Panels], int offset) {
  UNROLL for (int p = 0; p < Panels; ++p) {
    UNROLL for (int line = 0; line < Bytes; line += 64) {
      __builtin_prefetch(blocks[p] + offset + kPrefetchBytes + line, 0, 2);
    }
  }
}

// The two arithmetics. Each adds one block of `Panels` panels, times `Tokens` rows of x, to `sums`.
template <class Format> struct InFloat32 {
  using Input = float;
  static constexpr int kInputsPerBlock = Format::kColumns;
  static constexpr int kMaxTokens = Format::kInteger ? 4 : 6;
  static constexpr bool kEveryTileSize = !Format::kInteger;  // "exact" is not worth the build time
  // One long running sum would round each term to the size of a row's outliers, such as GPT-2's.
  static constexpr int kInputsPerRun = kInputsPerBlock > 64 ? kInputsPerBlock : 64;
  static constexpr int panels_for(int tokens) { return tokens * 4 + 8 <= kRegisters ? 4 : 2; }

  template <int Panels, int Tokens>
  static INLINE void add_block(const uint8_t* const (&blocks)[Panels], const float* x,
                               int64_t stride, F32 (&sums)[Panels][Tokens]) {
    prefetch<Format::kBytes>(blocks, 0);
    Format::each_column(blocks, [&](int column, const F32* weights) INLINE_LAMBDA {
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const F32 value = splat(x[t * stride + column]);
        UNROLL for (int p = 0; p < Panels; ++p) sums[p][t] += weights[p] * value;
      }
    });
  }
};

template <class Format> struct InInt8 {
  using Input = ActivationChunk;
  static constexpr int kInputsPerBlock = Format::kColumns / 32;
  static constexpr int kInputsPerRun = 0;  // all: a term is already the sum of a group
  static constexpr int kMaxTokens = kDotTokens;
  static constexpr bool kEveryTileSize = true;
  static constexpr int panels_for(int tokens) { return tokens * 8 + 8 <= kRegisters ? 4 : 2; }
  static constexpr int kGroups = Format::kGroup == 16 ? 2 : 1, kSteps = 8 / kGroups;  // of a chunk

  template <int Panels, int Tokens>
  static INLINE void add_block(const uint8_t* const (&blocks)[Panels], const ActivationChunk* x,
                               int64_t stride, F32 (&sums)[Panels][Tokens]) {
    _Pragma("GCC unroll 1") for (int chunk = 0; chunk < kInputsPerBlock; ++chunk, ++x) {
      constexpr int kShare = Format::kBytes / kInputsPerBlock;
      prefetch<kShare>(blocks, chunk * kShare);
      UNROLL for (int part = 0; part < kGroups; ++part) {
        const int group = (32 * chunk + 16 * part) / Format::kGroup;
        I32 dots[Panels][Tokens];
        UNROLL for (int t = 0; t < Tokens; ++t) {
          const I32 negated = splat(x[t * stride].negated_sum[kGroups == 1 ? 2 : part]);
          UNROLL for (int p = 0; p < Panels; ++p) {
            dots[p][t] = negated * (Format::zero(blocks[p], group) - kCodeShift<Format::kBits, Tokens>);
          }
        }
        const auto codes = [&](int p, int step) INLINE_LAMBDA {
          return Format::codes(blocks[p], chunk, part * kSteps + step);
        };
        add_dots<Format::kBits, kSteps>(dots, codes, x->codes + 16 * part, stride * sizeof *x);
        UNROLL for (int p = 0; p < Panels; ++p) {
          const F32 scale = Format::scale(blocks[p], group);
          UNROLL for (int t = 0; t < Tokens; ++t) {
            sums[p][t] += to_float(dots[p][t]) * (scale * x[t * stride].scale);
            if constexpr (Format::kHasMin) {
              const ActivationChunk& in = x[t * stride];
              const float sum = kGroups == 1 ? in.sum : -in.scale * in.negated_sum[part];
              sums[p][t] -= Format::min(blocks[p], group) * sum;
            }
          }
        }
      }
    }
  }
};

INLINE int64_t band_count(const Matrix& weight) {
  return ceil_div(weight.rows, kRowPadding) * kRowPadding / (kBandPanels * kLanes);
}

INLINE Matrix expert_of(Matrix stack, int64_t expert) {
  stack.data += expert * stack.expert_bytes;
  if (stack.row_scales) stack.row_scales += expert * band_count(stack) * kBandPanels * kLanes;
  return stack;
}

__attribute__((noinline)) void store_panel(const Matrix& weight, int64_t row, const F32* sums,
                                           int tokens, float* out) {
  const int64_t left = weight.rows - row;
  if (left <= 0) return;
  const F32 scale = weight.row_scales ? load_up_to(weight.row_scales + row, left) : splat(1.f);
  const F32 bias = weight.bias ? load_up_to(weight.bias + row, left) : F32{};
  for (int t = 0; t < tokens; ++t) store_up_to(out + t * weight.rows + row, sums[t] * scale + bias, left);
}

// The tile loop: one band times `Tokens` rows of x, with the sums in registers throughout.
template <class Format, class Arithmetic, int Tokens>
__attribute__((noinline)) void multiply_tile(const Matrix& weight, int64_t band,
                                             const typename Arithmetic::Input* x,
                                             int64_t block_count, float* out) {
  constexpr int Panels = Arithmetic::panels_for(Tokens);
  const int64_t stride = block_count * Arithmetic::kInputsPerBlock, bands = band_count(weight);
  for (int first = 0; first < kBandPanels; first += Panels) {
    const uint8_t* blocks[Panels];
    UNROLL for (int p = 0; p < Panels; ++p) {
      blocks[p] = weight.data + ((first + p) * bands + band) * block_count * Format::kBytes;
      UNROLL for (int t = 0; t < Tokens; ++t) {
        __builtin_prefetch(out + t * weight.rows + ((first + p) * bands + band) * kLanes, 1, 2);
      }
    }
    F32 sums[Panels][Tokens] = {};
    const auto add = [&](int64_t at, int64_t end, auto& into) INLINE_LAMBDA {
      for (; at < end; at += Arithmetic::kInputsPerBlock) {
        Arithmetic::add_block(blocks, x + at, stride, into);
        UNROLL for (int p = 0; p < Panels; ++p) blocks[p] += Format::kBytes;
      }
    };
    if constexpr (Arithmetic::kInputsPerRun == 0) {
      add(0, stride, sums);
    } else {
      for (int64_t at = 0; at < stride; at += Arithmetic::kInputsPerRun) {
        F32 run[Panels][Tokens] = {};
        add(at, min(stride, at + Arithmetic::kInputsPerRun), run);
        UNROLL for (int p = 0; p < Panels; ++p) {
          UNROLL for (int t = 0; t < Tokens; ++t) sums[p][t] += run[p][t];
        }
      }
    }
    F32 results[Panels][Tokens];  // a copy, as `sums` must have no address to stay in registers
    UNROLL for (int p = 0; p < Panels; ++p) {
      UNROLL for (int t = 0; t < Tokens; ++t) results[p][t] = sums[p][t];
    }
    for (int p = 0; p < Panels; ++p) {
      store_panel(weight, ((first + p) * bands + band) * kLanes, results[p], Tokens, out);
    }
  }
}

template <class Format, class Arithmetic>
void multiply_band(const Product& product, int64_t band, const typename Arithmetic::Input* x,
                   int64_t columns, int64_t token, int64_t end) {
  const int64_t block_count = columns / Format::kColumns;
  const auto tile = [&](int64_t first, auto tokens) {
    multiply_tile<Format, Arithmetic, tokens.value>(
        product.weight, band, x + first * block_count * Arithmetic::kInputsPerBlock, block_count,
        product.out + first * product.weight.rows);
  };
  constexpr int kMost = Arithmetic::kMaxTokens;
  if constexpr (Arithmetic::kEveryTileSize) {
    in_even_tiles<kMost>(token, end, tile);
  } else {
    for (; token + kMost <= end; token += kMost) tile(token, Constant<kMost>{});
    for (; token < end; ++token) tile(token, Constant<1>{});
  }
}

void project(const Projection& job, int threads) {
  if (job.rounded) {
    const int64_t chunks = job.tokens * job.columns / 32;
    constexpr int64_t kTaskChunks = 512;
    parallel_for(ceil_div(chunks, kTaskChunks), threads, [&](int64_t task) {
      for (int64_t i = task * kTaskChunks; i < min(chunks, (task + 1) * kTaskChunks); ++i) {
        round_chunk(job.x + 32 * i, job.rounded[i]);
      }
    });
  }
  int64_t bands = 0;
  for (int i = 0; i < job.product_count; ++i) bands += band_count(job.products[i].weight);
  const int64_t spans = job.spans ? job.span_count : ceil_div(job.tokens, kTaskTokens);

  parallel_for(bands * spans, threads, [&](int64_t task) {
    const Product* whole = job.products;
    int64_t band = task % bands;
    for (; band >= band_count(whole->weight); ++whole) band -= band_count(whole->weight);
    const int32_t first = task / bands * kTaskTokens;
    const Span span = job.spans ? job.spans[task / bands]
                                : Span{first, min<int32_t>(job.tokens, first + kTaskTokens), 0};
    const Product product{expert_of(whole->weight, span.expert), whole->out};

    with_format(product.weight.format, [&](auto format) {
      using Format = decltype(format);
      if constexpr (Format::kInteger) {
        if (job.rounded) {
          return multiply_band<Format, InInt8<Format>>(product, band, job.rounded, job.columns,
                                                       span.begin, span.end);
        }
      }
      multiply_band<Format, InFloat32<Format>>(product, band, job.x, job.columns, span.begin, span.end);
    });
  });
}

void embed(const Matrix& table, int64_t columns, const int32_t* ids, int64_t tokens, float* out,
           int threads) {
  parallel_for(tokens, threads, [&](int64_t token) {
    const int64_t row = min<int64_t>(max(ids[token], 0), table.rows - 1);
    const float scale = table.row_scales ? table.row_scales[row] : 1;
    with_format(table.format, [&](auto format) {
      using Format = decltype(format);
      const uint8_t* block[] = {table.data + row / kLanes * (columns / Format::kColumns) * Format::kBytes};
      for (int64_t at = 0; at < columns; at += Format::kColumns, block[0] += Format::kBytes) {
        Format::each_column(block, [&](int column, const F32* weights) {
          out[token * columns + at + column] = weights[0][row % kLanes] * scale;
        });
      }
    });
  });
}

}  // namespace
}  // namespace jaxinfer
