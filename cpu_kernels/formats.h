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

// weight = scale * (code - zero) - min, as in jaxinfer/quant/affine.py. A block holds, in order:
// float16 scales, float16 mins, int8 factors of each group's scale, the same for its min, and then
// the codes in chunks of 32 columns. A step is 4 columns of a chunk: one byte each, in every lane.
template <int Bits, int Group, int Block, bool HasMin> struct Affine {
  static constexpr bool kInteger = true, kHasMin = HasMin, kTwoLevel = Block > Group;
  static constexpr int kBits = Bits, kGroup = Group, kColumns = Block;
  static constexpr int kZero = HasMin ? 0 : 1 << (Bits - 1);
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;

  static constexpr int kFactorsAt = (1 + HasMin) * 2 * kLanes;
  static constexpr int kFactorBytes = kTwoLevel ? Block / Group * kLanes : 0;
  static constexpr int kCodesAt = kFactorsAt + (1 + HasMin) * kFactorBytes;
  static constexpr int kChunkBytes = Bits * kVectorBytes;
  static constexpr int kBytes = kCodesAt + Block / 32 * kChunkBytes;

  static INLINE F32 scale(const uint8_t* block, int group) { return level(block, group, 0); }
  static INLINE F32 min(const uint8_t* block, int group) { return level(block, group, 1); }

  static INLINE U32 codes(const uint8_t* block, int chunk, int step) {
    const uint8_t* low = block + kCodesAt + chunk * kChunkBytes;
    U32 codes = plane<kLowBits, 0>(low, step);
    if constexpr (kHighBits > 0) {
      codes |= plane<kHighBits, kLowBits>(low + kLowBits * kVectorBytes, step);
    }
    return codes;
  }

  template <int Panels, class Use>
  static INLINE void each_column(const uint8_t* const (&blocks)[Panels], Use use) {
    for (int group = 0; group < Block / Group; ++group) {
      F32 scales[Panels], mins[Panels];
      UNROLL for (int p = 0; p < Panels; ++p) {
        scales[p] = scale(blocks[p], group);
        mins[p] = HasMin ? min(blocks[p], group) : scales[p] * float(kZero);
      }
      _Pragma("GCC unroll 1") for (int at = group * Group; at < (group + 1) * Group; at += 4) {
        U32 four[Panels];
        UNROLL for (int p = 0; p < Panels; ++p) four[p] = codes(blocks[p], at / 32, at % 32 / 4);
        UNROLL for (int byte = 0; byte < 4; ++byte) {
          F32 weights[Panels];
          UNROLL for (int p = 0; p < Panels; ++p) {
            weights[p] = to_float((I32)(four[p] >> 8 * byte & 0xFF)) * scales[p] - mins[p];
          }
          use(at + byte, weights);
        }
      }
    }
  }

 private:
  static INLINE F32 level(const uint8_t* block, int group, int which) {
    const F32 value = load_float16(block + which * 2 * kLanes);
    if constexpr (!kTwoLevel) return value;
    return value * to_float(load_int8(block + kFactorsAt + which * kFactorBytes + group * kLanes));
  }

  // A step's `Width` bits from one bit plane, moved to bit `To` of each byte.
  template <int Width, int To> static INLINE U32 plane(const uint8_t* words, int step) {
    const U32 word = load<U32>(words + step * Width / 8 * kVectorBytes);
    const int from = step * Width % 8;
    constexpr uint32_t kMask = 0x01010101u * (((1u << Width) - 1) << To);
    return (from >= To ? word >> (from - To) : word << (To - from)) & kMask;
  }
};

// Names as in jaxinfer.quant, in the order of `with_format`.
constexpr const char* kFormatNames[] = {"float32",  "float16",        "bfloat16",
                                        "int4-g32", "int5-g32",       "int8-g32",
                                        "int4-g32x8-min", "int6-g16x16", nullptr};

template <class Use> INLINE void with_format(int format, Use use) {
  switch (format) {
    case 0: return use(Floats<Float32>{});
    case 1: return use(Floats<Float16>{});
    case 2: return use(Floats<BFloat16>{});
    case 3: return use(Affine<4, 32, 32, false>{});
    case 4: return use(Affine<5, 32, 32, false>{});
    case 5: return use(Affine<8, 32, 32, false>{});
    case 6: return use(Affine<4, 32, 256, true>{});
    case 7: return use(Affine<6, 16, 256, false>{});
  }
}

}  // namespace
}  // namespace jaxinfer
