// Vectors, and the few operations that differ between instruction sets.
//
// Everything built per instruction set has internal linkage and calls no library template.
// Otherwise the linker could hand an AVX-512 copy of a shared function to the portable path.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(JAXINFER_AVX512) || defined(JAXINFER_AVX2)
#include <immintrin.h>
#elif defined(JAXINFER_DOTPROD) || defined(JAXINFER_I8MM)
#include <arm_neon.h>
#define JAXINFER_NEON
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace jaxinfer {
namespace {

#if defined(JAXINFER_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(JAXINFER_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(JAXINFER_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kVectorBytes = 4 * kLanes;
constexpr float kInfinity = __builtin_inff();

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));  // two a lane
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using NarrowU16 = uint16_t __attribute__((vector_size(2 * kLanes)));  // one a lane
using NarrowI8 = int8_t __attribute__((vector_size(kLanes)));

template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T> INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void store(void* to, T value) { memcpy(to, &value, sizeof value); }

// The first `count` lanes, for the end of a row.
INLINE F32 load_up_to(const float* from, int64_t count) {
  if (count >= kLanes) return load<F32>(from);
  F32 value{};
  memcpy(&value, from, count * sizeof(float));
  return value;
}
INLINE void store_up_to(float* to, F32 value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE I32 splat(int32_t x) { return x - I32{}; }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

INLINE I32 lane_numbers() {
  I32 numbers;
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Lane i takes the value of lane i ^ distance.
template <class V> INLINE V exchange(V x, int distance) {
  V partner;
  UNROLL for (int i = 0; i < kLanes; ++i) partner[i] = x[i ^ distance];
  return partner;
}

// Combines all lanes pairwise.
template <class V, class Combine> INLINE auto fold(V x, Combine combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x = combine(x, exchange(x, distance));
  }
  return +x[0];
}
template <class V> INLINE auto sum_lanes(V x) { return fold(x, [](V a, V b) { return a + b; }); }
INLINE float max_lane(F32 x) { return fold(x, [](F32 a, F32 b) { return max(a, b); }); }

// To the nearest integer, ties to even, for |x| < 2^22.
INLINE I32 round_to_int(F32 x) { return (I32)(x + 0x1.8p23f) - 0x4B400000; }

// e^x within 2 ulp. It is 0 below -87 and stops growing at 88.
INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88.f), max(splat(-87.f), x));
  const I32 n = round_to_int(bounded * 1.44269504f);
  const F32 r = bounded - to_float(n) * 0.693359375f + to_float(n) * 2.12194440e-4f;
  F32 series = splat(1.f / 5040);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLL for (float term : kTerms) series = series * r + term;
  return x < -87.f ? F32{} : series * (F32)((n + 127) << 23);
}

template <int N> struct Constant { static constexpr int value = N; };

template <int Max, class Use> INLINE void with_constant(int64_t n, Use use) {
  if (n == Max) return use(Constant<Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(n, use);
}

// Cuts [begin, end) into the fewest tiles of at most `Max`, as even as can be, and calls
// `use(first, Constant<size>)` for each, so that the size can shape an array of registers.
template <int Max, class Use> INLINE void in_even_tiles(int64_t begin, int64_t end, Use use) {
  for (int64_t tiles = ceil_div(end - begin, Max); tiles > 0; --tiles) {
    const int64_t size = ceil_div(end - begin, tiles);
    with_constant<Max>(size, [&](auto constant) { use(begin, constant); });
    begin += size;
  }
}

// Each instruction set supplies widening loads, and a lookup of each byte in a table of 16.
#if defined(JAXINFER_AVX512)

INLINE F32 load_float16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
INLINE U32 load_uint16(const void* p) { return (U32)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
INLINE I32 load_int8(const void* p) { return (I32)_mm512_cvtepi8_epi32(load<__m128i>(p)); }
INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  return (U32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)bytes);
}

#elif defined(JAXINFER_AVX2)

INLINE F32 load_float16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
INLINE U32 load_uint16(const void* p) { return (U32)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
INLINE I32 load_int8(const void* p) {
  return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)));
}
INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)bytes);
}

#elif defined(JAXINFER_NEON)

INLINE F32 load_float16(const void* p) { return (F32)vcvt_f32_f16(load<float16x4_t>(p)); }
INLINE U32 load_uint16(const void* p) { return (U32)vmovl_u16(load<uint16x4_t>(p)); }
INLINE I32 load_int8(const void* p) {
  return (I32)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(p)))));
}
INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  return (U32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

#else

INLINE U32 load_uint16(const void* p) { return __builtin_convertvector(load<NarrowU16>(p), U32); }
INLINE I32 load_int8(const void* p) { return __builtin_convertvector(load<NarrowI8>(p), I32); }

INLINE F32 load_float16(const void* p) {
  const U32 half = load_uint16(p), magnitude = half & 0x7FFF;
  const U32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  const U32 subnormal = (U32)(to_float((I32)magnitude) * 0x1p-24f);
  return (F32)((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

INLINE U32 look_up(const uint8_t* table, U32 bytes) {
  uint8_t each[kVectorBytes];
  store(each, bytes);
  for (uint8_t& byte : each) byte = table[byte];
  return load<U32>(each);
}

#endif

// E4M3's bits, moved into a float16, give the same value times 2^-8, subnormals included.
INLINE F32 load_e4m3(const void* p) {
  const NarrowU16 half = __builtin_convertvector(load<NarrowI8>(p), NarrowU16) << 7 & 0xBF80;
  return load_float16(&half) * 256.f;
}

}  // namespace
}  // namespace jaxinfer
