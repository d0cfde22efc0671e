// Compiled once per instruction set, whose name arrives as JAXINFER_ISA.
#include "kernels.h"

#include "attention.h"
#include "matmul.h"
#include "rowwise.h"
#include "sampling.h"

#define TEXT(isa) #isa
#define DEFINE_KERNELS(isa) DEFINE_EXPANDED(isa)
#define DEFINE_EXPANDED(isa)                                              \
  const Kernels isa##_kernels = {TEXT(isa), kLanes,   kFormatNames, project, embed, \
                                 attend,    rms_norm, swiglu,       rotate,  draw}

namespace jaxinfer {
DEFINE_KERNELS(JAXINFER_ISA);
}
