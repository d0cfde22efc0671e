// The contract between the XLA bindings and the kernels, which are built once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxinfer {

constexpr int kPageTokens = 64;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxProducts = 8;
constexpr int kMaxStateDim = 256, kMaxTaps = 16, kMaxRank = 512;

// Weight rows are padded to a multiple of this, which is a whole band on every instruction set.
constexpr int kRowPadding = 64;

// 32 activations rounded to int8, with the sums that cancel a weight format's offset.
struct ActivationChunk {
  int8_t codes[32];
  float scale;
  float sum;               // scale * the sum of the codes
  int32_t negated_sum[3];  // of the first 16 codes, of the last 16, and of all
};

// A weight matrix in panel layout: see formats.h.
struct Matrix {
  const uint8_t* data;
  int format;  // an index into Kernels::formats
  int64_t rows;
  const float *row_scales, *bias;  // either may be null
  int64_t expert_bytes;            // from one expert's matrix to the next, if there are several
};

// out[tokens, weight.rows] = x[tokens, columns] @ weight.T * weight.row_scales + weight.bias
struct Product {
  Matrix weight;
  float* out;
};

// Consecutive tokens that go to one expert.
struct Span {
  int32_t begin, end, expert;
};

// Several products of one input, which share its rounding and one turn of the thread pool.
struct Projection {
  const float* x;
  int64_t tokens, columns;
  ActivationChunk* rounded;  // scratch of tokens * columns / 32; null keeps x in float32
  Product products[kMaxProducts];
  int product_count;
  const Span* spans;  // null without experts
  int64_t span_count;
};

// In the order of ACTIVATIONS in jaxinfer/ops/backend.py.
enum class Activation { kSilu, kGelu, kSigmoid };

// Each token goes through the gated MLPs of `chosen` experts. A pair is a token and one of those.
struct Mixture {
  const float* x;       // [tokens, hidden]
  const int32_t* ids;   // [tokens, chosen]
  const float* shares;  // the same
  float* out;           // like x
  int64_t tokens, chosen, experts;
  Matrix gate, up, down;
  // Scratch.
  float* wide;               // pairs * (hidden + 2 * inner)
  ActivationChunk* rounded;  // pairs * max(hidden, inner) / 32, or null
  int32_t* indices;          // 4 * pairs + experts + 1
  Activation activation = Activation::kSilu;
  float limit = 0;  // on each gate, and on the size of what it gates; 0 for none
};

// A low-rank addition to a product, from the adapter of each token. Within its row of the bank an
// adapter holds the rank that it uses, then [rank, columns], then [rank, rows].
struct Adaptation {
  const float *x, *bank;
  const int32_t* slots;  // [tokens] a row of the bank, or -1
  float* out;
  int64_t tokens, columns, rows, rank, slot_floats;
};

// A ragged batch, and where each of its rows keeps a recurrent state: as floats that run on from
// page to page. A row that begins at position 0 starts from zeros.
struct Recurrence {
  const int32_t *starts, *lengths, *table;  // as for attention, the table from the state's first page
  const int32_t* is_trial;                  // [rows] whether the state is to stay as it is
  int64_t rows, table_width;
  uint8_t* arena;
  int64_t block_stride, page_floats;
};

// Causal, and each channel by itself. The state is the last inputs, [taps - 1, channels].
struct Convolution {
  const float *x, *weight, *bias;  // [tokens, channels], [taps, channels], and [channels] or null
  float* out;
  int64_t channels, taps;
  bool silu;
};

// The state is [value_heads, key_dim, value_dim]. See delta_rule in jaxinfer/ops/backend.py.
struct DeltaRule {
  const float *qkv, *log_decay, *beta;
  float* out;
  int64_t key_heads, value_heads, key_dim, value_dim;
  bool decays_by_channel = false;
};

// In the order of KV_FORMATS in jaxinfer/quant/kv.py.
enum class KVFormat { kFloat32, kBFloat16, kInt8, kFloat8, kK8V4, kNVFP4 };

// A block of the arena is [kv_heads][page_bytes]: a page's keys, then its values. See kv_formats.h.
struct Attention {
  const float *q, *k, *v;  // [tokens, heads or kv_heads, head_dim]. q may be null, or k and v
  float* out;              // like q
  void* arena;
  KVFormat format;
  int64_t page_bytes, block_stride;
  const int32_t* starts;   // [rows + 1] where each row's tokens begin
  const int32_t* lengths;  // [rows] context lengths, the new tokens included
  const int32_t* table;    // [rows, table_width] blocks
  int64_t rows, table_width, heads, kv_heads, head_dim;
  int64_t window;  // a query sees this many tokens, itself included; 0 for all
  float scale;
  float soft_cap;  // 0 for none
  bool causal = true;
  bool scores = false;  // `out` then takes them, as [tokens, heads, table_width * kPageTokens]
  // See recall_chosen in jaxinfer/ops/backend.py.
  bool sparse = false, latent = false;
  const int32_t* positions = nullptr;  // [tokens, most_positions]
  int64_t most_positions = 0;
};

// How to choose one token. The fields of SamplingRow in jaxinfer/ops/sampling.py, which explains them.
struct Draw {
  float temperature, top_k, top_p, min_p, strip_uniform, token_uniform, forced;
};

struct Kernels {
  const char* name;
  int lanes;                   // floats in a vector, and so weight rows in a panel
  const char* const* formats;  // names, ended by a null

  void (*project)(const Projection&, int threads);
  void (*embed)(const Matrix&, int64_t columns, const int32_t* ids, int64_t tokens, float* out,
                int threads);
  void (*attend)(const Attention&, int threads);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width,
                   float* out, int threads);
  void (*gate)(Activation, const float* gate, const float* up, int64_t rows, int64_t width,
               float* out, int threads);
  void (*rotate)(const float* x, const float* cos, const float* sin, int64_t tokens, int64_t heads,
                 int64_t head_dim, float* out, int threads);
  void (*draw)(const float* logits, int64_t vocabulary, const Draw*, int64_t rows, int32_t* tokens,
               int threads);
  void (*convolve)(const Recurrence&, const Convolution&, int threads);
  void (*delta_rule)(const Recurrence&, const DeltaRule&, int threads);
  void (*route)(const float* scores, int64_t tokens, int64_t experts, int64_t chosen, bool normalize,
                int32_t* ids, float* shares, int threads);
  void (*mix_experts)(const Mixture&, int threads);
  void (*adapt)(const Adaptation&, int threads);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, dotprod_kernels, i8mm_kernels;

// The instruction sets that this CPU runs, slowest first. Null past the last.
const Kernels* supported_kernels(size_t index);

}  // namespace jaxinfer
