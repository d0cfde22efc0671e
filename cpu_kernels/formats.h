// Weight formats, as the kernels read them.
//
// A matrix is cut into panels of kLanes rows, and a panel into blocks of columns. Within a block
// the rows are interleaved, so every load gives one value per row and no sum crosses lanes.
// jaxinfer/ops/cpu/panels.py writes this layout.
//
// A format gives kColumns and kBytes of a block, and `Format::each_column(blocks, use)`, which
// calls `use(column, weights)` with the float32 weights of that column in each of several panels.
#pragma once

#include "simd.h"

namespace jaxinfer {
namespace {

struct Float32 {
  static constexpr int kColumns = 1, kBytes = kVectorBytes;
  static INLINE F32 column(const uint8_t* block, int) { return load<F32>(block); }
};

struct Float16 {
  static constexpr int kColumns = 1, kBytes = kVectorBytes / 2;
  static INLINE F32 column(const uint8_t* block, int) { return load_float16(block); }
};

struct BFloat16 {  // a lane holds two columns
  static constexpr int kColumns = 2, kBytes = kVectorBytes;
  static INLINE F32 column(const uint8_t* block, int index) {
    const U32 pair = load<U32>(block);
    return (F32)(index == 0 ? pair << 16 : pair & 0xFFFF0000);
  }
};

struct Float8 {
  static constexpr int kColumns = 1, kBytes = kLanes;
  static INLINE F32 column(const uint8_t* block, int) { return load_e4m3(block); }
};

template <class Encoding> struct Floats : Encoding {
  static constexpr bool kInteger = false;

  template <int Panels, class Use>
  static INLINE void each_column(const uint8_t* const (&blocks)[Panels], Use use) {
    UNROLL for (int column = 0; column < Encoding::kColumns; ++column) {
      F32 weights[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) weights[p] = Encoding::column(blocks[p], column);
      use(column, weights);
    }
  }
};

// FP8 with a float32 scale before each `Group` columns.
template <int Group> struct GroupedFloat8 {
  static constexpr bool kInteger = false;
  static constexpr int kColumns = Group, kBytes = kVectorBytes + Group * kLanes;

  template <int Panels, class Use>
  static INLINE void each_column(const uint8_t* const (&blocks)[Panels], Use use) {
    for (int column = 0; column < Group; ++column) {
      F32 weights[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) {
        weights[p] = load_e4m3(blocks[p] + kVectorBytes + column * kLanes) * load<F32>(blocks[p]);
      }
      use(column, weights);
    }
  }
};

// Codes that are their own value. They come in chunks of 32 columns, in the bit planes of
// jaxinfer/quant/bitplanes.py. A step is 4 columns of a chunk: one byte each, in every lane.
template <int Bits> struct PlainCodes {
  static constexpr int kBits = Bits, kChunkBytes = Bits * kVectorBytes;
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;

  static INLINE U32 read(const uint8_t* chunk, int step) {
    U32 codes = plane<kLowBits, 0>(chunk, step);
    if constexpr (kHighBits > 0) {
      codes |= plane<kHighBits, kLowBits>(chunk + kLowBits * kVectorBytes, step);
    }
    return codes;
  }

  // A step's `Width` bits from one bit plane, moved to bit `To` of each byte.
  template <int Width, int To> static INLINE U32 plane(const uint8_t* words, int step) {
    const U32 word = load<U32>(words + step * Width / 8 * kVectorBytes);
    const int from = step * Width % 8;
    constexpr uint32_t kMask = 0x01010101u * (((1u << Width) - 1) << To);
    return (from >= To ? word >> (from - To) : word << (To - from)) & kMask;
  }
};

// E2M1 codes, read as 5-bit ones: 16 plus twice their value.
struct E2M1Codes {
  static constexpr int kBits = 5, kChunkBytes = 4 * kVectorBytes;
  static INLINE U32 read(const uint8_t* chunk, int step) {
    static constexpr uint8_t kTable[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    return look_up(kTable, PlainCodes<4>::read(chunk, step));
  }
};

// IQ4 codes, read as 8-bit ones: 128 plus their value.
struct IQ4Codes {
  static constexpr int kBits = 8, kChunkBytes = 4 * kVectorBytes;
  static INLINE U32 read(const uint8_t* chunk, int step) {
    static constexpr uint8_t kTable[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                         129, 141, 153, 166, 181, 197, 217, 241};
    return look_up(kTable, PlainCodes<4>::read(chunk, step));
  }
};

INLINE I32 load_uint8(const void* p) { return load_int8(p) & 0xFF; }

// Unless they say otherwise, levels are only scales.
struct Scales {
  static constexpr bool kHasMin = false, kHasZeroPoint = false;
};

// The levels of jaxinfer/quant/affine.py, in order: float16 scales, float16 mins, int8 factors of
// each group's scale, and the same for its min.
template <int Group, int Block, bool HasMin> struct AffineLevels : Scales {
  static constexpr bool kHasMin = HasMin, kTwoLevel = Block > Group;
  static constexpr int kGroup = Group, kColumns = Block;
  static constexpr int kFactorsAt = (1 + HasMin) * 2 * kLanes;
  static constexpr int kFactorBytes = kTwoLevel ? Block / Group * kLanes : 0;
  static constexpr int kLevelBytes = kFactorsAt + (1 + HasMin) * kFactorBytes;

  static INLINE F32 scale(const uint8_t* block, int group) { return level(block, group, 0); }
  static INLINE F32 min(const uint8_t* block, int group) { return level(block, group, 1); }
  static INLINE F32 level(const uint8_t* block, int group, int which) {
    const F32 value = load_float16(block + which * 2 * kLanes);
    if constexpr (!kTwoLevel) return value;
    return value * to_float(load_int8(block + kFactorsAt + which * kFactorBytes + group * kLanes));
  }
};

// Float16 scales and mins, and then a byte for each group with a 4-bit factor of both.
struct NibbleLevels : Scales {
  static constexpr bool kHasMin = true;
  static constexpr int kGroup = 16, kColumns = 256, kLevelBytes = (4 + 16) * kLanes;

  static INLINE F32 scale(const uint8_t* block, int group) { return level(block, group, 0); }
  static INLINE F32 min(const uint8_t* block, int group) { return level(block, group, 1); }
  static INLINE F32 level(const uint8_t* block, int group, int which) {
    const I32 factors = load_int8(block + (4 + group) * kLanes) >> 4 * which & 15;
    return load_float16(block + which * 2 * kLanes) * to_float(factors);
  }
};

// A float32 scale for each group, and then a byte for each: the code that stands for 0.
template <int Group> struct ZeroPointLevels : Scales {
  static constexpr bool kHasZeroPoint = true;
  static constexpr int kGroup = Group, kColumns = Group < 32 ? 32 : Group;
  static constexpr int kZerosAt = kColumns / Group * kVectorBytes;
  static constexpr int kLevelBytes = kZerosAt + kColumns / Group * kLanes;

  static INLINE F32 scale(const uint8_t* block, int group) {
    return load<F32>(block + group * kVectorBytes);
  }
  static INLINE I32 zero_point(const uint8_t* block, int group) {
    return load_uint8(block + kZerosAt + group * kLanes);
  }
};

struct MXFP4Levels : Scales {
  static constexpr int kGroup = 32, kColumns = 32, kLevelBytes = kLanes;
  static INLINE F32 scale(const uint8_t* block, int) {  // 2^(byte - 128), as E2M1Codes doubles
    const I32 byte = load_uint8(block);
    return (F32)(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23);
  }
};

struct NVFP4Levels : Scales {
  static constexpr int kGroup = 16, kColumns = 32, kLevelBytes = 2 * kLanes;
  static INLINE F32 scale(const uint8_t* block, int group) {
    return load_e4m3(block + group * kLanes) * 0.5f;  // E2M1Codes doubles
  }
};

// weight = scale * (code - zero) - min. A block holds its levels, and then its codes.
template <class Codes, class Levels> struct Integers : Levels {
  using Levels::kColumns, Levels::kGroup, Levels::kHasMin, Levels::kHasZeroPoint;
  using Levels::kLevelBytes;
  static constexpr bool kInteger = true;
  static constexpr int kBits = Codes::kBits;
  static constexpr int kBytes = kLevelBytes + kColumns / 32 * Codes::kChunkBytes;

  // A vector for zero points, and otherwise a constant.
  static INLINE auto zero(const uint8_t* block, int group) {
    if constexpr (kHasZeroPoint) return Levels::zero_point(block, group);
    else return kHasMin ? 0 : 1 << (kBits - 1);
  }

  static INLINE U32 codes(const uint8_t* block, int chunk, int step) {
    return Codes::read(block + kLevelBytes + chunk * Codes::kChunkBytes, step);
  }

  template <int Panels, class Use>
  static INLINE void each_column(const uint8_t* const (&blocks)[Panels], Use use) {
    for (int group = 0; group < kColumns / kGroup; ++group) {
      F32 scales[Panels], mins[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) {
        scales[p] = Levels::scale(blocks[p], group);
        if constexpr (kHasMin) mins[p] = Levels::min(blocks[p], group);
        else if constexpr (!kHasZeroPoint) mins[p] = scales[p] * float(zero(blocks[p], group));
      }
      _Pragma("GCC unroll 1") for (int at = group * kGroup; at < (group + 1) * kGroup; at += 4) {
        U32 four[Panels];
        UNROLL for (int p = 0; p < Panels; ++p) four[p] = codes(blocks[p], at / 32, at % 32 / 4);
        UNROLL for (int byte = 0; byte < 4; ++byte) {
          F32 weights[Panels];
          UNROLL for (int p = 0; p < Panels; ++p) {
            const I32 code = (I32)(four[p] >> 8 * byte & 0xFF);
            if constexpr (kHasZeroPoint) {
              weights[p] = to_float(code - zero(blocks[p], group)) * scales[p];
            } else {
              weights[p] = to_float(code) * scales[p] - mins[p];
            }
          }
          use(at + byte, weights);
        }
      }
    }
  }
};

template <int Bits, int Group, int Block, bool HasMin>
using Affine = Integers<PlainCodes<Bits>, AffineLevels<Group, Block, HasMin>>;
template <int Bits, int Group>
using ZeroPointed = Integers<PlainCodes<Bits>, ZeroPointLevels<Group>>;

// Each format, under its name in jaxinfer.quant. panels.py widens the levels of others to fit one.
#define EACH_FORMAT(DO)                                          \
  DO("float32", Floats<Float32>)                                 \
  DO("float16", Floats<Float16>)                                 \
  DO("bfloat16", Floats<BFloat16>)                               \
  DO("fp8", Floats<Float8>)                                      \
  DO("fp8-g128", GroupedFloat8<128>)                             \
  DO("nvfp4", Integers<E2M1Codes, NVFP4Levels>)                  \
  DO("mxfp4", Integers<E2M1Codes, MXFP4Levels>)                  \
  DO("iq4_nl", Integers<IQ4Codes, AffineLevels<32, 32, false>>)  \
  DO("iq4_xs", Integers<IQ4Codes, AffineLevels<32, 256, false>>) \
  DO("int4-g32", Affine<4, 32, 32, false>)                       \
  DO("int5-g32", Affine<5, 32, 32, false>)                       \
  DO("int8-g32", Affine<8, 32, 32, false>)                       \
  DO("int4-g32-min", Affine<4, 32, 32, true>)                    \
  DO("int5-g32-min", Affine<5, 32, 32, true>)                    \
  DO("int2-g16x16-min4", Integers<PlainCodes<2>, NibbleLevels>)  \
  DO("int3-g16x16", Affine<3, 16, 256, false>)                   \
  DO("int4-g32x8-min", Affine<4, 32, 256, true>)                 \
  DO("int5-g32x8-min", Affine<5, 32, 256, true>)                 \
  DO("int6-g16x16", Affine<6, 16, 256, false>)                   \
  DO("int4-g16-zp-float32", ZeroPointed<4, 16>)                  \
  DO("int4-g32-zp-float32", ZeroPointed<4, 32>)                  \
  DO("int4-g128-zp-float32", ZeroPointed<4, 128>)                \
  DO("int8-g16-zp-float32", ZeroPointed<8, 16>)                  \
  DO("int8-g32-zp-float32", ZeroPointed<8, 32>)                  \
  DO("int8-g128-zp-float32", ZeroPointed<8, 128>)

#define NAME(name, ...) name,
constexpr const char* kFormatNames[] = {EACH_FORMAT(NAME) nullptr};

template <class Use> INLINE void with_format(int format, Use use) {
#define USE_IF_CHOSEN(name, ...) if (format-- == 0) return use(__VA_ARGS__{});
  EACH_FORMAT(USE_IF_CHOSEN)
}

}  // namespace
}  // namespace jaxinfer
