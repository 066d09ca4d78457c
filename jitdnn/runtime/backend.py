"""From IR text to object code: LLVM's passes and its code generator.

It imports nothing of jitdnn, so that a worker process can load it quickly and give the same bytes.
In jitdnn's own process only `llvm.py` calls it, which adds the lock and the shelter from signals.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as binding


class Machine(NamedTuple):
    """All that decides the code besides the IR, as plain data that can go through a pipe."""

    triple: str
    cpu: str
    features: str
    level: int = 1


def object_code(ir: str, machine: Machine) -> bytes:
    with optimized(ir, machine) as (module, generator):
        return bytes(generator.emit_object(module))


@contextmanager
def optimized(ir: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    """The module after the passes, and LLVM's target machine for it.

    The builder has already hoisted and unrolled, so a full pipeline would only cost time.
    """
    with ExitStack() as owned:
        context = owned.enter_context(binding.create_context())
        generator = _generator(machine)
        module = owned.enter_context(binding.parse_assembly(ir, context))
        module.data_layout = str(generator.target_data)
        module.verify()
        options = owned.enter_context(binding.create_pipeline_tuning_options())
        _passes().run(module, owned.enter_context(binding.create_pass_builder(generator, options)))
        yield module, generator


def target_machine(machine: Machine) -> Any:
    _initialize()
    return binding.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu,
        features=machine.features,
        opt=machine.level,
        reloc="pic",
        codemodel="small",
    )


@cache
def _generator(machine: Machine) -> Any:
    """Kept, because LLVM takes a millisecond to set each new one up for its first function."""
    return target_machine(machine)


@cache
def _passes() -> Any:
    """One for good, because llvmlite does not free a pass manager when it is closed."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    return passes


@cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
