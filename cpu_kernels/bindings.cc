// The kernels as XLA FFI handlers, and a few C functions that describe them to Python.
// jaxinfer/ops/cpu/backend.py is the only caller, and it guarantees the shapes.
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

// The instruction sets that this CPU runs, slowest first.
const std::vector<const Kernels*>& supported() {
  static const auto sets = [] {
    std::vector<const Kernels*> found = {&portable_kernels};
#if defined(JAXINFER_X86)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(&avx2_kernels);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
      found.push_back(&avx512_kernels);
    }
#endif
    return found;
  }();
  return sets;
}

const Kernels& kernels(int32_t isa) {
  return *supported()[std::min<size_t>(isa, supported().size() - 1)];
}

// Every handler takes the instruction set, the thread count, and how many tokens are not padding.
auto bind() { return ffi::Ffi::Bind().Attr<int32_t>("isa").Attr<int32_t>("threads").Arg<Ints>(); }

int64_t valid(Ints count, int64_t capacity) {
  return std::clamp<int64_t>(*count.typed_data(), 0, capacity);
}

ffi::Error Project(int32_t isa, int32_t threads, Ints count, Floats x, ffi::RemainingArgs weights,
                   ffi::Span<const int32_t> formats, ffi::Result<Bytes> scratch,
                   ffi::RemainingRets outs) {
  if (weights.size() > kMaxProducts) return ffi::Error::InvalidArgument("too many weights");
  Projection job{x.typed_data(), valid(count, x.dimensions()[0]), x.dimensions()[1]};
  if (scratch->element_count() > 0) {
    job.rounded = reinterpret_cast<ActivationChunk*>(scratch->typed_data());
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    ffi::Result<Floats> out = outs.get<Floats>(i).value();
    const Matrix weight{weights.get<Bytes>(i)->typed_data(), formats[i], out->dimensions()[1]};
    job.products[job.product_count++] = {weight, out->typed_data()};
  }
  kernels(isa).project(job, threads);
  return ffi::Error::Success();
}

ffi::Error Embed(int32_t isa, int32_t threads, Ints count, Ints ids, Bytes table, int32_t format,
                 int32_t rows, ffi::Result<Floats> out) {
  kernels(isa).embed({table.typed_data(), format, rows}, out->dimensions()[1], ids.typed_data(),
                     valid(count, ids.element_count()), out->typed_data(), threads);
  return ffi::Error::Success();
}

ffi::Error Attend(int32_t isa, int32_t threads, Ints starts, Ints lengths, Ints table, Floats q,
                  Floats k, Floats v, ffi::AnyBuffer, int32_t format, float scale, int32_t window,
                  float soft_cap, ffi::Result<Floats> out, ffi::Result<ffi::AnyBuffer> arena) {
  if (q.dimensions()[2] > kMaxHeadDim) return ffi::Error::InvalidArgument("heads are too wide");
  const int64_t page_bytes = arena->size_bytes() / arena->dimensions()[0] / k.dimensions()[1];
  kernels(isa).attend(
      {q.typed_data(), k.typed_data(), v.typed_data(), out->typed_data(), arena->untyped_data(),
       static_cast<KVFormat>(format), page_bytes, starts.typed_data(),
       lengths.typed_data(), table.typed_data(), table.dimensions()[0], table.dimensions()[1],
       q.dimensions()[1], k.dimensions()[1], q.dimensions()[2], window, scale, soft_cap},
      threads);
  return ffi::Error::Success();
}

ffi::Error RmsNorm(int32_t isa, int32_t threads, Ints count, Floats x, Floats weight, float epsilon,
                   ffi::Result<Floats> out) {
  const int64_t tokens = x.dimensions()[0], width = weight.element_count();
  const int64_t rows = valid(count, tokens) * (x.element_count() / tokens / width);
  kernels(isa).rms_norm(x.typed_data(), weight.typed_data(), epsilon, rows, width,
                        out->typed_data(), threads);
  return ffi::Error::Success();
}

ffi::Error Swiglu(int32_t isa, int32_t threads, Ints count, Floats gate, Floats up,
                  ffi::Result<Floats> out) {
  kernels(isa).swiglu(gate.typed_data(), up.typed_data(), valid(count, gate.dimensions()[0]),
                      gate.dimensions()[1], out->typed_data(), threads);
  return ffi::Error::Success();
}

ffi::Error Rotate(int32_t isa, int32_t threads, Ints count, Floats x, Floats cos, Floats sin,
                  ffi::Result<Floats> out) {
  kernels(isa).rotate(x.typed_data(), cos.typed_data(), sin.typed_data(),
                      valid(count, x.dimensions()[0]), x.dimensions()[1], x.dimensions()[2],
                      out->typed_data(), threads);
  return ffi::Error::Success();
}

// Leaves its results untouched, so the system commits their memory only as it is written.
ffi::Error Reserve(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

#define HANDLER(symbol, function, binding)                  \
  EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame* frame) {  \
    static auto* handler = (binding).To(function).release(); \
    return handler->Call(frame);                            \
  }

HANDLER(jaxinfer_project, Project,
        bind().Arg<Floats>().RemainingArgs().Attr<ffi::Span<const int32_t>>("formats")
            .Ret<Bytes>().RemainingRets())
HANDLER(jaxinfer_embed, Embed,
        bind().Arg<Ints>().Arg<Bytes>().Attr<int32_t>("format").Attr<int32_t>("rows").Ret<Floats>())
HANDLER(jaxinfer_attend, Attend,
        bind().Arg<Ints>().Arg<Ints>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
            .Arg<ffi::AnyBuffer>().Attr<int32_t>("format").Attr<float>("scale")
            .Attr<int32_t>("window").Attr<float>("soft_cap").Ret<Floats>().Ret<ffi::AnyBuffer>())
HANDLER(jaxinfer_rms_norm, RmsNorm,
        bind().Arg<Floats>().Arg<Floats>().Attr<float>("epsilon").Ret<Floats>())
HANDLER(jaxinfer_swiglu, Swiglu, bind().Arg<Floats>().Arg<Floats>().Ret<Floats>())
HANDLER(jaxinfer_rotate, Rotate, bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>())
HANDLER(jaxinfer_reserve, Reserve, ffi::Ffi::Bind().RemainingRets())

EXPORT int jaxinfer_isa_count() { return static_cast<int>(supported().size()); }
EXPORT const char* jaxinfer_isa_name(int isa) { return kernels(isa).name; }
EXPORT int jaxinfer_isa_lanes(int isa) { return kernels(isa).lanes; }
EXPORT const char* jaxinfer_format_name(int format) { return portable_kernels.formats[format]; }
EXPORT int jaxinfer_chunk_bytes() { return sizeof(ActivationChunk); }

}  // namespace jaxinfer
