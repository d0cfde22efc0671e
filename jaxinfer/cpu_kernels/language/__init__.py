"""What kernels are written in. Running such code does not compute: it emits LLVM IR.

A Python number is known at that time, and a `Value` only when the kernel runs. So a `for` over
`range` unrolls, a `for` over `loop` is a loop, `if` chooses what to compile, and `when` branches.
"""

from jaxinfer.cpu_kernels.language.control import (
    Var,
    cases,
    even_tiles,
    loop,
    vector_groups,
    vectors,
    when,
    while_true,
)
from jaxinfer.cpu_kernels.language.refs import Lanes, Ref, copy, scratch, static_memory
from jaxinfer.cpu_kernels.language.routines import Closure, Symbol, routine
from jaxinfer.cpu_kernels.language.tracing import Target, lanes, target
from jaxinfer.cpu_kernels.language.values import (
    Int,
    Value,
    call,
    ceil_div,
    constant,
    full,
    lane_numbers,
    maximum,
    minimum,
    pinned,
    sqrt,
    where,
)

__all__ = [
    "Closure",
    "Int",
    "Lanes",
    "Ref",
    "Symbol",
    "Target",
    "Value",
    "Var",
    "call",
    "cases",
    "ceil_div",
    "constant",
    "copy",
    "even_tiles",
    "full",
    "lane_numbers",
    "lanes",
    "loop",
    "maximum",
    "minimum",
    "pinned",
    "routine",
    "scratch",
    "sqrt",
    "static_memory",
    "target",
    "vector_groups",
    "vectors",
    "when",
    "where",
    "while_true",
]
