// One head's keys or values for a page, in each format of jaxinfer/quant/kv.py.
//
// Keys lie [dim][token], so that one vector holds the scores of several tokens, and values lie
// [token][dim]. A page gives its `bytes`, can `write` a token, and can `read` as a matrix of floats
// or bfloat16. A quantized page is decoded for that into a buffer that stays in the core's cache.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace jaxinfer {
namespace {

enum Order { kByDim, kByToken };

template <Order order> INLINE int64_t place(int64_t token, int64_t d, int64_t width) {
  return order == kByDim ? d * kPageTokens + token : token * width + d;
}

// bfloat16 is held as uint16_t.
INLINE float widen(float x) { return x; }
INLINE F32 widen(const float* p) { return load<F32>(p); }
INLINE F32 widen(const uint16_t* p) { return (F32)(load_uint16(p) << 16); }
INLINE float widen(uint16_t x) {
  const uint32_t bits = uint32_t{x} << 16;
  return load<float>(&bits);
}
INLINE void narrow(float x, float& to) { to = x; }
INLINE void narrow(float x, uint16_t& to) {  // to nearest, ties to even
  const uint32_t bits = load<uint32_t>(&x);
  to = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class Element, Order order> struct FloatPage {
  static constexpr bool kRotated = false;
  static int64_t bytes(int64_t dim) { return kPageTokens * dim * sizeof(Element); }
  static const Element* read(const uint8_t* page, int64_t, float*) { return (const Element*)page; }
  static void write(uint8_t* page, int64_t token, const float* x, int64_t dim) {
    for (int64_t d = 0; d < dim; ++d) narrow(x[d], ((Element*)page)[place<order>(token, d, dim)]);
  }
  static void read_token(const uint8_t* page, int64_t token, int64_t dim, float* out) {
    for (int64_t d = 0; d < dim; ++d) out[d] = widen(((const Element*)page)[place<order>(token, d, dim)]);
  }
};

// The orthonormal Sylvester Hadamard transform, which is its own inverse.
void hadamard(float* x, int64_t dim) {
  const float norm = 1 / __builtin_sqrtf(dim);
  for (int64_t i = 0; i < dim; i += kLanes) {
    F32 own = load<F32>(x + i) * norm;
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
      own = exchange(own, distance) + ((lane_numbers() & distance) != 0 ? -own : own);
    }
    store(x + i, own);
  }
  for (int64_t distance = kLanes; distance < dim; distance *= 2) {
    for (int64_t i = 0; i < dim; i += kLanes) {
      if (i & distance) continue;
      const F32 a = load<F32>(x + i), b = load<F32>(x + i + distance);
      store(x + i, a + b);
      store(x + i + distance, a - b);
    }
  }
}

// The code of the nearest narrow float, ties to even, saturating at `largest`.
template <int ExponentBits, int MantissaBits> INLINE U32 to_minifloat(F32 x, float largest) {
  constexpr int kBias = (1 << (ExponentBits - 1)) - 1, kDropped = 23 - MantissaBits;
  constexpr float kSmallestNormal = 2.f / (1 << kBias);
  const F32 size = min(splat(largest), max(x, -x));
  const U32 bits = (U32)size - ((127 - kBias) << 23);
  const U32 normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const U32 subnormal = (U32)round_to_int(size * ((1 << MantissaBits) / kSmallestNormal));
  const U32 sign = (U32)x >> 31 << (ExponentBits + MantissaBits);
  return (size < kSmallestNormal ? subnormal : normal) | sign;
}

struct Float16Scales {
  using Scale = uint16_t;
  static constexpr int kBits = 8;
  static INLINE F32 scales(const Scale* p) { return load_float16(p); }
  static INLINE Scale to_scale(float x) {  // a NaN stays one, and fails the request that made it
    return x != x ? 0x7E00 : to_minifloat<5, 10>(splat(x), 65504)[0];
  }
};

struct Int8KV : Float16Scales {
  static int64_t group(int64_t dim) { return min<int64_t>(dim, 64); }
  static INLINE Scale scale_for(float largest) { return to_scale(largest / 127); }
  static INLINE F32 decode(const uint8_t* p, int) { return to_float(load_int8(p)); }
  static INLINE U32 encode(F32 x) { return (U32)round_to_int(min(splat(127.f), max(splat(-127.f), x))); }
};

struct Float8KV : Float16Scales {
  static int64_t group(int64_t dim) { return dim; }
  static INLINE Scale scale_for(float largest) { return to_scale(largest / 448); }
  static INLINE F32 decode(const uint8_t* p, int) { return load_e4m3(p); }
  static INLINE U32 encode(F32 x) { return to_minifloat<4, 3>(x, 448); }
};

struct NVFP4KV {
  using Scale = uint8_t;
  static constexpr int kBits = 4;
  static int64_t group(int64_t) { return 16; }
  static INLINE F32 scales(const Scale* p) { return load_e4m3(p); }
  static INLINE Scale scale_for(float largest) {
    return to_minifloat<4, 3>(splat(max(largest / 6, 0x1p-9f)), 448)[0];
  }
  static INLINE F32 decode(const uint8_t* p, int nibble) {
    const NarrowU16 code = __builtin_convertvector(load<NarrowI8>(p), NarrowU16) >> 4 * nibble;
    const NarrowU16 half = (code & 8) << 12 | (code & 7) << 9;  // the same value times 2^-14
    return load_float16(&half) * 0x1p14f;
  }
  static INLINE U32 encode(F32 x) { return to_minifloat<2, 1>(x, 6); }
};

// Codes, and then scales as [group][token]. With 4-bit codes, a byte holds dimension d of the first
// half in its low nibble, and the same of the second half in its high one.
template <class Codes, Order order, bool Rotated> struct QuantizedPage {
  using Scale = typename Codes::Scale;
  static constexpr bool kRotated = Rotated;
  static int64_t width(int64_t dim) { return dim * Codes::kBits / 8; }
  static int64_t bytes(int64_t dim) {
    return kPageTokens * (width(dim) + dim / Codes::group(dim) * sizeof(Scale));
  }

  static void write(uint8_t* page, int64_t token, const float* given, int64_t dim) {
    const int64_t group = Codes::group(dim), row = width(dim);
    float x[kMaxHeadDim];
    uint32_t codes[kMaxHeadDim];
    memcpy(x, given, dim * sizeof(float));
    if (Rotated) hadamard(x, dim);
    for (int64_t at = 0; at < dim; at += group) {
      F32 largest{}, finite{};
      for (int64_t d = at; d < at + group; d += kLanes) {
        largest = max(largest, max(load<F32>(x + d), -load<F32>(x + d)));
        finite += load<F32>(x + d) * 0.f;
      }
      const Scale stored[kLanes] = {Codes::scale_for(max_lane(largest) + sum_lanes(finite))};
      ((Scale*)(page + kPageTokens * row))[at / group * kPageTokens + token] = stored[0];
      const float scale = Codes::scales(stored)[0];
      for (int64_t d = at; d < at + group; d += kLanes) {
        store(codes + d, Codes::encode(load<F32>(x + d) / (scale == 0 ? 1 : scale)));
      }
    }
    for (int64_t d = 0; d < row; ++d) {
      page[place<order>(token, d, row)] = Codes::kBits == 4 ? codes[d] | codes[d + row] << 4 : codes[d];
    }
  }

  static const float* read(const uint8_t* page, int64_t dim, float* out) {
    const int64_t group = Codes::group(dim), row = width(dim);
    const Scale* stored = (const Scale*)(page + kPageTokens * row);
    for (int64_t at = 0; at < dim; at += group, stored += kPageTokens) {
      const int nibble = at / row;
      const uint8_t* codes = page + place<order>(0, at % row, row);
      for (int64_t token = 0; token < kPageTokens; token += kLanes) {
        const F32 scales = Codes::scales(stored + token);
        for (int lane = 0; lane < (order == kByDim ? 1 : kLanes); ++lane) {
          const F32 scale = order == kByDim ? scales : splat(scales[lane]);
          for (int64_t d = 0; d < group; d += order == kByDim ? 1 : kLanes) {
            const F32 code = Codes::decode(codes + place<order>(token + lane, d, row), nibble);
            store(out + place<order>(token + lane, at + d, dim), code * scale);
          }
        }
      }
    }
    return out;
  }

  static void read_token(const uint8_t* page, int64_t token, int64_t dim, float* out) {
    static_assert(order == kByToken);
    const int64_t group = Codes::group(dim), row = width(dim);
    const Scale* stored = (const Scale*)(page + kPageTokens * row) + token / kLanes * kLanes;
    for (int64_t at = 0; at < dim; at += group, stored += kPageTokens) {
      const F32 scale = splat(Codes::scales(stored)[token % kLanes]);
      for (int64_t d = 0; d < group; d += kLanes) {
        store(out + at + d, Codes::decode(page + token * row + at % row + d, at / row) * scale);
      }
    }
  }
};

}  // namespace
}  // namespace jaxinfer
