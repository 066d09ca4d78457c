"""`export`."""

import os
from pathlib import Path
from typing import Any

from jitdnn.codegen.standalone import Place, Turn, standalone_ir
from jitdnn.core.errors import InvalidArgumentsError, speaking_of
from jitdnn.exporting.files import checked_paths, write_all
from jitdnn.exporting.header import Argument, header
from jitdnn.exporting.programs import program_files
from jitdnn.runtime import llvm
from jitdnn.runtime.lowered import Lowered, lowered_of


def export(
    pd: object, path: str | os.PathLike[str], name: str | None = None, *, example: Any = None
) -> tuple[Path, ...]:
    """Write an object file at `path`, and a C header beside it. Gives the paths that it wrote.

    The function is called `name`, or by default after the file. For a primitive descriptor or one
    of `ops.kernels`, it takes `pd.inputs`, then `pd.outputs`, then scratch and optional threads.

    `pd` may also be a jitted function, with a tuple of arguments as its `example`, or an ONNX
    session, with an input feed. The code serves those sizes, and a third file has the weights.
    """
    if whole := getattr(pd, "__exported__", None):
        code_path, header_path, name = checked_paths(path, name)
        with speaking_of("export"):
            exported = whole(example)
        files = program_files(exported, code_path, header_path, name)
    else:
        lowered = lowered_of("export", pd)
        if example is not None:
            raise InvalidArgumentsError("export: a primitive has its sizes, and takes no example")
        files = _kernel_files(lowered, *checked_paths(path, name))
    write_all(files)
    return tuple(files)


def _kernel_files(
    lowered: Lowered, code_path: Path, header_path: Path, name: str
) -> dict[Path, bytes | bytearray]:
    kernel, target = lowered.kernel, lowered.kernel.target
    tensors = [p for p in lowered.parameters if p.name != "scratchpad"]
    places: list[Place | bytes] = [(parameter.name, 0) for parameter in tensors]
    places += [table.tobytes() for table in lowered.tables]
    arguments = [
        Argument(p.name, p.desc.data_type, p.is_output, f"{p.desc}, {p.desc.get_size()} bytes")
        for p in sorted(tensors, key=lambda parameter: parameter.is_output)
    ]
    turn = Turn(kernel, lowered.sizes, lowered.useful_workers, places)
    ir = standalone_ir(target, name, [each.name for each in arguments], [turn])
    title = f"{lowered.label.name} {lowered.label.problem}"
    return {
        code_path: llvm.object_code(ir, target),
        header_path: header(name, title, target, arguments),
    }
