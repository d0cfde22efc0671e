// Asks the CPU which builds of the kernels it can run.
#include <vector>

#include "kernels.h"

#if defined(JAXINFER_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxinfer {
namespace {

std::vector<const Kernels*> find_supported() {
  std::vector<const Kernels*> found = {&portable_kernels};
#if defined(JAXINFER_X86)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2_kernels);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&avx512_kernels);
  }
#elif defined(JAXINFER_ARM) && defined(__linux__)
  constexpr unsigned long kDotProd = 1 << 20, kI8mm = 1 << 13;  // older headers lack these
  if (!(getauxval(AT_HWCAP) & kDotProd)) return found;
  found.push_back(&dotprod_kernels);
  if (getauxval(AT_HWCAP2) & kI8mm) found.push_back(&i8mm_kernels);
#elif defined(JAXINFER_ARM) && defined(__ARM_FEATURE_DOTPROD)  // as on all Apple silicon
  found.push_back(&dotprod_kernels);
#endif
  return found;
}

}  // namespace

const Kernels* supported_kernels(size_t index) {
  static const auto found = find_supported();
  return index < found.size() ? found[index] : nullptr;
}

}  // namespace jaxinfer
