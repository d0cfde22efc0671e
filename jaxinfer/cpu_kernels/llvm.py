"""From a traced module to machine code, and from that to an address in this process."""

from collections.abc import Mapping
from functools import cache

from llvmlite import binding

from jaxinfer.cpu_kernels.isa import host_architecture
from jaxinfer.cpu_kernels.language.tracing import Module, Target

VERSION = binding.llvm_version_info, binding.get_process_triple()

_linked: list[binding.ResourceTracker] = []  # code is unloaded once nothing refers to these


@cache
def _machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    triple = binding.get_process_triple()
    if target.architecture != host_architecture():
        triple = f"{target.architecture}-unknown-linux-gnu"
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{name}" for name in target.features),
        reloc="pic",
        codemodel="small",
    )


def compile(traced: Module) -> bytes:
    """An object file."""
    machine = _machine(traced.target)
    with binding.create_context() as context:
        module = binding.parse_assembly(str(traced.node), context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=2)
        # The kernels have done all of this themselves.
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        code = machine.emit_object(module)
        module.close()
    return code


@cache
def _linker() -> binding.LLJIT:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The older linker may put an object's sections too far apart for its own references.
    return binding.create_lljit_compiler(use_jit_link=True)


def link(name: str, code: bytes, callees: Mapping[str, int]) -> int:
    """The address of the function that an object file defines, given those of what it calls."""
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for callee, address in callees.items():
        library.import_symbol(callee, address)
    _linked.append(library.export_symbol(name).link(_linker(), name))
    return _linked[-1][name]
