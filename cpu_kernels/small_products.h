// Products of small row-major matrices, which fit a core's cache.
#pragma once

#include "kv_formats.h"
#include "simd.h"

namespace jaxinfer {
namespace {

INLINE float dot(const float* a, const float* b, int64_t count) {
  F32 sums[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    UNROLL for (int v = 0; v < 2; ++v) sums[v] += load<F32>(a + i + v * kLanes) * load<F32>(b + i + v * kLanes);
  }
  for (; i < count; i += kLanes) sums[0] += load_up_to(a + i, count - i) * load_up_to(b + i, count - i);
  return sum_lanes(sums[0] + sums[1]);
}

template <int Rows, int Vectors, class Element>
void add_tile(const float* a, int64_t stride, const Element* b, int64_t depth,
              int64_t width, float* c, float kept) {
  F32 sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = kept * load<F32>(c + r * width + v * kLanes);
  }
  for (int64_t k = 0; k < depth; ++k, b += width) {
    F32 right[Vectors];
    UNROLL for (int line = 0; line < Vectors * kLanes; line += 64 / sizeof(Element)) {
      __builtin_prefetch(b + line + 2048 / sizeof(Element), 0, 2);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = widen(b + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const F32 left = splat(a[r * stride + k]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += left * right[v];
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(c + r * width + v * kLanes, sums[r][v]);
  }
}

// c[rows, width] = kept * c + a[rows, depth] @ b[depth, width], with a's rows `stride` apart.
template <class Element>
void add_product(const float* a, int64_t stride, const Element* b, int64_t depth,
                 int64_t width, int64_t rows, float* c, float kept = 1) {
  in_even_tiles<6>(0, rows, [&](int64_t row, auto height) {
    in_even_tiles<kRegisters / 8>(0, width / kLanes, [&](int64_t vector, auto vectors) {
      add_tile<height.value, vectors.value>(a + row * stride, stride, b + vector * kLanes, depth,
                                            width, c + row * width + vector * kLanes, kept);
    });
  });
  for (int64_t column = width / kLanes * kLanes; column < width; ++column) {
    for (int64_t row = 0; row < rows; ++row) {
      c[row * width + column] *= kept;
      for (int64_t k = 0; k < depth; ++k) {
        c[row * width + column] += a[row * stride + k] * widen(b[k * width + column]);
      }
    }
  }
}

}  // namespace
}  // namespace jaxinfer
