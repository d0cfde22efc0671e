// Compiled once per instruction set, whose name arrives as JAXINFER_ISA.
#include "kernels.h"

#include "adapters.h"
#include "experts.h"
#include "matmul.h"
#include "recurrence.h"
#include "rowwise.h"
#include "sampling.h"
#include "sparse_attention.h"

#define TEXT(isa) #isa
#define DEFINE_KERNELS(isa) DEFINE_EXPANDED(isa)
#define DEFINE_EXPANDED(isa)                                                                       \
  const Kernels isa##_kernels = {TEXT(isa), kLanes, kFormatNames, project,  embed,      attend,    \
                                 rms_norm,  gate,   rotate,       draw,     convolve,   delta_rule, \
                                 route,     mix_experts, adapt}

namespace jaxinfer {
DEFINE_KERNELS(JAXINFER_ISA);
}
