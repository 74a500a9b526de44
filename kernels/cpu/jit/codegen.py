"""LLVM IR to machine code. It imports nothing of opsreg, since a worker runs it as a program."""

import marshal
import sys

from llvmlite import binding as llvm

Target = tuple[str, str, str]
"""The triple, the CPU and its features."""
Order = tuple[str, Target, bool]
"""The arguments of `object_code`."""


def machine_for(target: Target) -> llvm.TargetMachine:
    triple, cpu, features = target
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def object_code(source: str, target: Target, quickly: bool) -> bytes:
    machine = machine_for(target)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops are already as wide as they should be.
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    (_few_passes() if quickly else builder.getModulePassManager()).run(module, builder)
    code: bytes = machine.emit_object(module)
    return code


def _few_passes() -> llvm.ModulePassManager:
    """Code generation does the rest: it merges repeated work, and hoists what is cheap."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    return passes


if __name__ == "__main__":
    answer = b""  # which says that it is ready
    while True:  # until its input ends
        marshal.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
        answer = object_code(*marshal.load(sys.stdin.buffer))
