// The kernels as XLA FFI handlers, and a few C functions that describe them to Python.
// jaxinfer/ops/cpu/backend.py is the only caller, and it guarantees the shapes.
#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxinfer {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Bytes = ffi::Buffer<ffi::U8>;
using Offsets = ffi::Span<const int64_t>;

const Kernels& kernels(int32_t isa) {
  const Kernels* found = supported_kernels(isa);
  return found ? *found : portable_kernels;
}

// Every handler takes the instruction set and the thread count.
auto bind_uncounted() { return ffi::Ffi::Bind().Attr<int32_t>("isa").Attr<int32_t>("threads"); }
// Most are also told how many tokens are not padding.
auto bind() { return bind_uncounted().Arg<Ints>(); }
// Those with a state take the starts, lengths, table and trials of the rows, and the arenas.
auto bind_recurrent() {
  return bind().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<ffi::AnyBuffer>().Attr<Offsets>("place");
}

int64_t valid(Ints count, int64_t capacity) {
  return std::clamp<int64_t>(*count.typed_data(), 0, capacity);
}

// Weights lie at `offsets` in buffers that hold many. A part with a negative offset is absent.
class Weights {
 public:
  Weights(ffi::RemainingArgs buffers, Offsets offsets) : buffers_(buffers), offsets_(offsets) {}

  template <class T> const T* next() {
    const int64_t offset = offsets_[part_++];
    if (offset < 0) return nullptr;
    const void* start = buffers_.get<ffi::AnyBuffer>(buffer_++)->untyped_data();
    return reinterpret_cast<const T*>(static_cast<const uint8_t*>(start) + offset);
  }
  Matrix next_matrix(int format, int64_t rows, int64_t expert_bytes = 0) {
    return {next<uint8_t>(), format, rows, next<float>(), next<float>(), expert_bytes};
  }

 private:
  ffi::RemainingArgs buffers_;
  Offsets offsets_;
  size_t part_ = 0, buffer_ = 0;
};

ActivationChunk* chunks_in(ffi::Result<Bytes> scratch) {
  return scratch->element_count() ? reinterpret_cast<ActivationChunk*>(scratch->typed_data()) : nullptr;
}

// x may first be normed, or be the gate of `up`, into `prepared`.
ffi::Error Project(int32_t isa, int32_t threads, Ints count, Floats x, ffi::RemainingArgs buffers,
                   Offsets offsets, ffi::Span<const int32_t> formats, float epsilon, int32_t activation,
                   ffi::Result<Floats> prepared, ffi::Result<Bytes> rounded, ffi::RemainingRets outs) {
  if (outs.size() > kMaxProducts) return ffi::Error::InvalidArgument("too many weights");
  Projection job{x.typed_data(), valid(count, x.dimensions()[0]), x.dimensions()[1], chunks_in(rounded)};
  Weights weights(buffers, offsets);
  const float *norm = weights.next<float>(), *up = weights.next<float>();
  float* ready = prepared->typed_data();
  if (norm) kernels(isa).rms_norm(job.x, norm, epsilon, job.tokens, job.columns, ready, threads);
  if (up) kernels(isa).gate(Activation(activation), job.x, up, job.tokens, job.columns, ready, threads);
  if (norm || up) job.x = ready;
  for (size_t i = 0; i < outs.size(); ++i) {
    ffi::Result<Floats> out = outs.get<Floats>(i).value();
    const Matrix weight = weights.next_matrix(formats[i], out->dimensions()[1]);
    job.products[job.product_count++] = {weight, out->typed_data()};
  }
  kernels(isa).project(job, threads);
  return ffi::Error::Success();
}

// x is [heads, tokens, columns], and each head has a matrix of the stack to itself.
ffi::Error ProjectHeads(int32_t isa, int32_t threads, Ints count, Floats x, ffi::RemainingArgs buffers,
                        Offsets offsets, Offsets stack, ffi::Result<Floats> out, ffi::Result<Bytes> rounded) {
  const int32_t heads = x.dimensions()[0], tokens = x.dimensions()[1], real = valid(count, tokens);
  std::vector<Span> spans;
  for (int32_t head = 0; head < heads; ++head) spans.push_back({head * tokens, head * tokens + real, head});
  const Product product{Weights(buffers, offsets).next_matrix(stack[0], stack[1], stack[2]), out->typed_data()};
  kernels(isa).project({x.typed_data(), heads * tokens, x.dimensions()[2], chunks_in(rounded), {product}, 1, spans.data(), heads},
                       threads);
  return ffi::Error::Success();
}

ffi::Error Embed(int32_t isa, int32_t threads, Ints count, Ints ids, ffi::RemainingArgs buffers,
                 Offsets offsets, int32_t format, int32_t rows, ffi::Result<Floats> out) {
  kernels(isa).embed(Weights(buffers, offsets).next_matrix(format, rows), out->dimensions()[1],
                     ids.typed_data(), valid(count, ids.element_count()), out->typed_data(), threads);
  return ffi::Error::Success();
}

const float* unless_empty(Floats x) { return x.element_count() ? x.typed_data() : nullptr; }

// If there are keys to store, the second result must be the arenas themselves.
ffi::Error Attend(int32_t isa, int32_t threads, Ints starts, Ints lengths, Ints table, Floats q,
                  Floats k, Floats v, ffi::AnyBuffer arenas, Ints positions, int32_t format, int64_t page_bytes,
                  int32_t slot, float scale, int32_t window, float soft_cap, bool causal, bool scores,
                  bool sparse, ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer>) {
  const int64_t dim = k.dimensions()[2];
  if (dim > kMaxHeadDim) return ffi::Error::InvalidArgument("heads are too wide");
  const int64_t kv_heads = k.dimensions()[1], stride = arenas.size_bytes() / arenas.dimensions()[0];
  uint8_t* arena = static_cast<uint8_t*>(arenas.untyped_data()) + slot * kv_heads * page_bytes;
  kernels(isa).attend(
      {unless_empty(q), unless_empty(k), v.typed_data(), out->typed_data(), arena,
       static_cast<KVFormat>(format), page_bytes, stride, starts.typed_data(),
       lengths.typed_data(), table.typed_data(), table.dimensions()[0], table.dimensions()[1],
       q.dimensions()[1], kv_heads, dim, window, scale, soft_cap, causal, scores, sparse,
       q.dimensions()[2] > dim, positions.typed_data(), positions.dimensions()[1]},
      threads);
  return ffi::Error::Success();
}

ffi::Error RmsNorm(int32_t isa, int32_t threads, Ints count, Floats x, ffi::RemainingArgs buffers,
                   Offsets offsets, float epsilon, ffi::Result<Floats> out) {
  const int64_t tokens = x.dimensions()[0], width = x.dimensions().back();
  const int64_t rows = valid(count, tokens) * (x.element_count() / tokens / width);
  kernels(isa).rms_norm(x.typed_data(), Weights(buffers, offsets).next<float>(), epsilon, rows,
                        width, out->typed_data(), threads);
  return ffi::Error::Success();
}

ffi::Error Rotate(int32_t isa, int32_t threads, Ints count, Floats cos, Floats sin,
                  ffi::RemainingArgs inputs, ffi::RemainingRets outs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Floats x = inputs.get<Floats>(i).value();
    kernels(isa).rotate(x.typed_data(), cos.typed_data(), sin.typed_data(),
                        valid(count, x.dimensions()[0]), x.dimensions()[1], x.dimensions()[2],
                        outs.get<Floats>(i).value()->typed_data(), threads);
  }
  return ffi::Error::Success();
}

// `place` is the state's first page, its offset in a block, and how many floats a page holds.
Recurrence recurrence(Ints starts, Ints lengths, Ints table, Ints trials, Offsets place, ffi::AnyBuffer arenas) {
  return {starts.typed_data(), lengths.typed_data(), table.typed_data() + place[0], trials.typed_data(),
          table.dimensions()[0], table.dimensions()[1],
          static_cast<uint8_t*>(arenas.untyped_data()) + place[1],
          int64_t(arenas.size_bytes()) / arenas.dimensions()[0], place[2]};
}

ffi::Error Convolve(int32_t isa, int32_t threads, Ints starts, Ints lengths, Ints table, Ints trials,
                    ffi::AnyBuffer, Offsets place, Floats x, ffi::RemainingArgs buffers,
                    Offsets offsets, int32_t taps, bool silu, ffi::Result<Floats> out,
                    ffi::Result<ffi::AnyBuffer> arenas) {
  if (taps > kMaxTaps) return ffi::Error::InvalidArgument("too many taps");
  Weights weights(buffers, offsets);
  kernels(isa).convolve(recurrence(starts, lengths, table, trials, place, *arenas),
                        {x.typed_data(), weights.next<float>(), weights.next<float>(),
                         out->typed_data(), x.dimensions()[1], taps, silu},
                        threads);
  return ffi::Error::Success();
}

ffi::Error Delta(int32_t isa, int32_t threads, Ints starts, Ints lengths, Ints table, Ints trials,
                 ffi::AnyBuffer, Offsets place, Floats qkv, Floats log_decay, Floats beta, Offsets heads,
                 ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> arenas) {
  if (std::max(heads[2], heads[3]) > kMaxStateDim) return ffi::Error::InvalidArgument("heads are too wide");
  kernels(isa).delta_rule(recurrence(starts, lengths, table, trials, place, *arenas),
                          {qkv.typed_data(), log_decay.typed_data(), beta.typed_data(),
                           out->typed_data(), heads[0], heads[1], heads[2], heads[3],
                           log_decay.dimensions().size() == 3},
                          threads);
  return ffi::Error::Success();
}

ffi::Error Route(int32_t isa, int32_t threads, Ints count, Floats scores, bool normalize,
                 ffi::Result<Ints> ids, ffi::Result<Floats> shares) {
  kernels(isa).route(scores.typed_data(), valid(count, scores.dimensions()[0]), scores.dimensions()[1],
                     ids->dimensions()[1], normalize, ids->typed_data(), shares->typed_data(), threads);
  return ffi::Error::Success();
}

// `stacks` has the format, rows and bytes of an expert, for each of the three matrices.
ffi::Error MixExperts(int32_t isa, int32_t threads, Ints count, Floats x, Ints ids, Floats shares,
                      ffi::RemainingArgs buffers, Offsets offsets, Offsets stacks, int32_t experts,
                      int32_t activation, float limit, ffi::Result<Floats> out, ffi::Result<Floats> wide,
                      ffi::Result<Bytes> rounded, ffi::Result<Ints> indices) {
  Weights weights(buffers, offsets);
  const auto stack = [&](int i) { return weights.next_matrix(stacks[3 * i], stacks[3 * i + 1], stacks[3 * i + 2]); };
  kernels(isa).mix_experts({x.typed_data(), ids.typed_data(), shares.typed_data(), out->typed_data(),
                            valid(count, x.dimensions()[0]), ids.dimensions()[1], experts, stack(0),
                            stack(1), stack(2), wide->typed_data(), chunks_in(rounded), indices->typed_data(),
                            Activation(activation), limit},
                           threads);
  return ffi::Error::Success();
}

ffi::Error Adapt(int32_t isa, int32_t threads, Ints count, Floats x, Floats, Floats bank, Ints slots,
                 int64_t offset, int32_t rank, ffi::Result<Floats> out) {
  if (rank > kMaxRank) return ffi::Error::InvalidArgument("the rank is too high");
  kernels(isa).adapt({x.typed_data(), bank.typed_data() + offset, slots.typed_data(), out->typed_data(),
                      valid(count, x.dimensions()[0]), x.dimensions()[1], out->dimensions()[1], rank,
                      bank.dimensions()[1]},
                     threads);
  return ffi::Error::Success();
}

ffi::Error DrawTokens(int32_t isa, int32_t threads, Floats logits, Floats draws,
                      ffi::Result<Ints> tokens) {
  kernels(isa).draw(logits.typed_data(), logits.dimensions()[1],
                    reinterpret_cast<const Draw*>(draws.typed_data()), draws.dimensions()[0],
                    tokens->typed_data(), threads);
  return ffi::Error::Success();
}

// Leaves its results untouched, so the system commits their memory only as it is written.
ffi::Error Reserve(ffi::RemainingRets arenas) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  for (size_t i = 0; i < arenas.size(); ++i) {
    const ffi::AnyBuffer arena = *arenas.get<ffi::AnyBuffer>(i).value();
    const uintptr_t start = reinterpret_cast<uintptr_t>(arena.untyped_data());
    const uintptr_t begin = (start + kHugePage - 1) & -kHugePage;
    const uintptr_t end = (start + arena.size_bytes()) & -kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
  return ffi::Error::Success();
}

}  // namespace

#define HANDLER(symbol, function, binding)                  \
  EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame* frame) {  \
    static auto* handler = (binding).To(function).release(); \
    return handler->Call(frame);                            \
  }

HANDLER(jaxinfer_project, Project,
        bind().Arg<Floats>().RemainingArgs().Attr<Offsets>("offsets")
            .Attr<ffi::Span<const int32_t>>("formats").Attr<float>("epsilon")
            .Attr<int32_t>("activation").Ret<Floats>().Ret<Bytes>().RemainingRets())
HANDLER(jaxinfer_project_heads, ProjectHeads,
        bind().Arg<Floats>().RemainingArgs().Attr<Offsets>("offsets").Attr<Offsets>("stack")
            .Ret<Floats>().Ret<Bytes>())
HANDLER(jaxinfer_embed, Embed,
        bind().Arg<Ints>().RemainingArgs().Attr<Offsets>("offsets").Attr<int32_t>("format")
            .Attr<int32_t>("rows").Ret<Floats>())
HANDLER(jaxinfer_attend, Attend,
        bind().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
            .Arg<ffi::AnyBuffer>().Arg<Ints>().Attr<int32_t>("format").Attr<int64_t>("page_bytes")
            .Attr<int32_t>("slot").Attr<float>("scale").Attr<int32_t>("window")
            .Attr<float>("soft_cap").Attr<bool>("causal").Attr<bool>("scores").Attr<bool>("sparse")
            .Ret<Floats>().Ret<ffi::AnyBuffer>())
HANDLER(jaxinfer_rms_norm, RmsNorm,
        bind().Arg<Floats>().RemainingArgs().Attr<Offsets>("offsets").Attr<float>("epsilon")
            .Ret<Floats>())
HANDLER(jaxinfer_rotate, Rotate, bind().Arg<Floats>().Arg<Floats>().RemainingArgs().RemainingRets())
HANDLER(jaxinfer_convolve, Convolve,
        bind_recurrent().Arg<Floats>().RemainingArgs().Attr<Offsets>("offsets").Attr<int32_t>("taps")
            .Attr<bool>("silu").Ret<Floats>().Ret<ffi::AnyBuffer>())
HANDLER(jaxinfer_delta_rule, Delta,
        bind_recurrent().Arg<Floats>().Arg<Floats>().Arg<Floats>().Attr<Offsets>("heads")
            .Ret<Floats>().Ret<ffi::AnyBuffer>())
HANDLER(jaxinfer_route, Route, bind().Arg<Floats>().Attr<bool>("normalize").Ret<Ints>().Ret<Floats>())
HANDLER(jaxinfer_mix_experts, MixExperts,
        bind().Arg<Floats>().Arg<Ints>().Arg<Floats>().RemainingArgs().Attr<Offsets>("offsets")
            .Attr<Offsets>("stacks").Attr<int32_t>("experts").Attr<int32_t>("activation")
            .Attr<float>("limit").Ret<Floats>().Ret<Floats>().Ret<Bytes>().Ret<Ints>())
HANDLER(jaxinfer_adapt, Adapt,
        bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Attr<int64_t>("offset")
            .Attr<int32_t>("rank").Ret<Floats>())
HANDLER(jaxinfer_draw, DrawTokens, bind_uncounted().Arg<Floats>().Arg<Floats>().Ret<Ints>())
HANDLER(jaxinfer_reserve, Reserve, ffi::Ffi::Bind().RemainingRets())

EXPORT const char* jaxinfer_isa_name(int isa) { return supported_kernels(isa) ? kernels(isa).name : nullptr; }
EXPORT int jaxinfer_isa_lanes(int isa) { return kernels(isa).lanes; }
EXPORT const char* jaxinfer_format_name(int format) { return portable_kernels.formats[format]; }
EXPORT int jaxinfer_chunk_bytes() { return sizeof(ActivationChunk); }

}  // namespace jaxinfer
