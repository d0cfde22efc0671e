// Integer products, which is where instruction sets differ most.
//
// `add_dots<Bits, Steps>(sums, codes, x, stride)` adds to each lane of sums[p][t] the products of
// unsigned `Bits`-bit weight codes with int8 activations. In step i, `codes(p, i)` has four codes a
// lane, and they meet the four bytes at x + t * stride + 4 * i. `Steps` is 4 or 8.
#pragma once

#include "simd.h"

namespace jaxinfer {
namespace {

#if defined(JAXINFER_NEON)

template <int Bits, int Steps, int Panels, int Tokens, class Codes>
INLINE void add_dots_by_token(I32 (&sums)[Panels][Tokens], Codes codes, const int8_t* x,
                              int64_t stride) {
  UNROLL for (int i = 0; i < Steps; i += 4) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      int8x16_t four[4];  // sdot is signed: see kCodeShift
      UNROLL for (int j = 0; j < 4; ++j) four[j] = (int8x16_t)(codes(p, i + j) ^ (Bits == 8 ? 0x80808080 : 0));
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const int8x16_t sixteen = vld1q_s8(x + t * stride + 4 * i);
        int32x4_t sum = (int32x4_t)sums[p][t];
        sum = vdotq_laneq_s32(sum, four[0], sixteen, 0);
        sum = vdotq_laneq_s32(sum, four[1], sixteen, 1);
        sum = vdotq_laneq_s32(sum, four[2], sixteen, 2);
        sum = vdotq_laneq_s32(sum, four[3], sixteen, 3);
        sums[p][t] = (I32)sum;
      }
    }
  }
}

// usmmla multiplies two rows of eight codes by two tokens of eight activations.
template <int Steps, int Panels, int Tokens, class Codes>
INLINE void add_dots_by_pair(I32 (&sums)[Panels][Tokens], Codes codes, const int8_t* x,
                             int64_t stride) {
#if defined(JAXINFER_I8MM)
  constexpr int kPairs = (Tokens + 1) / 2;
  int32x4_t upper[Panels][kPairs] = {}, lower[Panels][kPairs] = {};  // rows 0 and 1; rows 2 and 3
  UNROLL for (int i = 0; i < Steps; i += 2) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      const uint32x4_t first = (uint32x4_t)codes(p, i), second = (uint32x4_t)codes(p, i + 1);
      const uint8x16_t above = (uint8x16_t)vzip1q_u32(first, second);
      const uint8x16_t below = (uint8x16_t)vzip2q_u32(first, second);
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const int8_t* at = x + 2 * pair * stride + 4 * i;
        const int8x16_t both = vcombine_s8(vld1_s8(at), vld1_s8(at + (2 * pair + 1 < Tokens) * stride));
        upper[p][pair] = vusmmlaq_s32(upper[p][pair], above, both);
        lower[p][pair] = vusmmlaq_s32(lower[p][pair], below, both);
      }
    }
  }
  UNROLL for (int p = 0; p < Panels; ++p) {
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const int32x4_t a = upper[p][t / 2], b = lower[p][t / 2];
      sums[p][t] += (I32)(t % 2 ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b));
    }
  }
#endif
}

#if defined(JAXINFER_I8MM)
constexpr int kDotTokens = 8, kFewestPaired = 4;  // below that, rearranging costs more than it saves
#else
constexpr int kDotTokens = 4, kFewestPaired = kDotTokens + 1;
#endif

// What add_dots takes off each code.
template <int Bits, int Tokens> constexpr int kCodeShift = Bits == 8 && Tokens < kFewestPaired ? 128 : 0;

template <int Bits, int Steps, int Panels, int Tokens, class Codes>
INLINE void add_dots(I32 (&sums)[Panels][Tokens], Codes codes, const int8_t* x, int64_t stride) {
  if constexpr (Tokens < kFewestPaired) add_dots_by_token<Bits, Steps>(sums, codes, x, stride);
  else add_dots_by_pair<Steps>(sums, codes, x, stride);
}

#else

// Elsewhere, a ByteDot keeps one of the sums.
#if defined(JAXINFER_AVX512)
template <int Bits> struct ByteDot {
  I32 sum;
  INLINE void start(I32 offset) { sum = offset; }
  INLINE void add(U32 codes, I32 x, int /*step*/) {
    // As an intrinsic, GCC copies the accumulator to another register around each use.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  }
  INLINE I32 total() const { return sum; }
};
#elif defined(JAXINFER_AVX2)
template <int Bits> struct ByteDot {
  // Products are summed in int16 for as many steps as cannot overflow.
  static constexpr int kRun = Bits <= 4 ? 8 : Bits <= 7 ? 1 << (7 - Bits) : 1;
  I32 sum;
  I16 pairs;

  static INLINE I16 multiply(U32 codes, I32 x) {
    return (I16)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
  }
  static INLINE I32 widen(I16 x, int16_t factor) {
    return (I32)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(factor));
  }
  INLINE void start(I32 offset) { sum = offset, pairs = I16{}; }
  INLINE void add(U32 codes, I32 x, int step) {
    if constexpr (Bits == 8) {  // even one step could overflow, so the nibbles go separately
      sum += widen(multiply(codes >> 4 & 0x0F0F0F0F, x), 16);
      pairs += multiply(codes & 0x0F0F0F0F, x);
      asm("" : "+x"(sum));
    } else {
      if (step > 0 && step % kRun == 0) sum += widen(pairs, 1), pairs = I16{};
      pairs += multiply(codes, x);
    }
    asm("" : "+x"(pairs));  // or GCC regroups the additions and spills every product
  }
  INLINE I32 total() const { return sum + widen(pairs, 1); }
};
#else
template <int Bits> struct ByteDot {
  I32 sum;
  static INLINE I32 widen(I16 x) { return ((I32)((U32)x << 16) >> 16) + ((I32)x >> 16); }
  INLINE void start(I32 offset) { sum = offset; }
  INLINE void add(U32 codes, I32 x, int /*step*/) {
    const I16 even = (I16)((U16)codes & 0xFF) * ((I16)((U16)x << 8) >> 8);
    const I16 odd = (I16)((U16)codes >> 8) * ((I16)x >> 8);
    sum += Bits == 8 ? widen(even) + widen(odd) : widen(even + odd);
  }
  INLINE I32 total() const { return sum; }
};
#endif

constexpr int kDotTokens = kRegisters == 32 ? 6 : 4;  // the most that fit the registers
template <int Bits, int Tokens> constexpr int kCodeShift = 0;

template <int Bits, int Steps, int Panels, int Tokens, class Codes>
INLINE void add_dots(I32 (&sums)[Panels][Tokens], Codes codes, const int8_t* x, int64_t stride) {
  ByteDot<Bits> dots[Panels][Tokens];
  UNROLL for (int p = 0; p < Panels; ++p) {
    UNROLL for (int t = 0; t < Tokens; ++t) dots[p][t].start(sums[p][t]);
  }
  UNROLL for (int i = 0; i < Steps; ++i) {
    U32 step[Panels];
    UNROLL for (int p = 0; p < Panels; ++p) step[p] = codes(p, i);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const I32 four = splat(load<int32_t>(x + t * stride + 4 * i));
      UNROLL for (int p = 0; p < Panels; ++p) dots[p][t].add(step[p], four, i);
    }
  }
  UNROLL for (int p = 0; p < Panels; ++p) {
    UNROLL for (int t = 0; t < Tokens; ++t) sums[p][t] = dots[p][t].total();
  }
}

#endif

}  // namespace
}  // namespace jaxinfer
