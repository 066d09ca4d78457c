"""Writes a kernel as an object file with a C header."""

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template

from jitdnn.codegen.standalone import standalone_ir
from jitdnn.core.arguments import Parameter
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import is_c_function
from jitdnn.runtime import llvm
from jitdnn.runtime.lowered import lowered_of

_C_TYPES = {"f32": "float", "f64": "double", "s32": "int32_t", "s8": "int8_t", "u8": "uint8_t"}
_C_TYPES |= {"s4": "uint8_t", "u4": "uint8_t"}
_KEYWORDS = """
    asm auto bool break case catch char class const constexpr continue default delete do double else
    enum explicit export extern false float for friend goto if inline int long main namespace new
    operator private protected public register restrict return short signed sizeof static struct
    switch template this throw true try typedef typename typeof union unsigned using virtual void
    volatile while and bitand bitor compl not or xor nullptr alignas alignof and_eq co_await
    co_return co_yield concept const_cast consteval constinit contract_assert decltype dynamic_cast
    mutable noexcept not_eq or_eq reinterpret_cast requires static_assert static_cast thread_local
    typeid typeof_unqual xor_eq
"""
# What compilers, <stddef.h>, <stdint.h> and the header itself define.
_DEFINED = re.compile(
    r"linux|unix|std|NULL|offsetof|unreachable|WIN(32|64|NT)|(jitdnn|JITDNN)_.*|.*_t"
    r"|(U?INT(_LEAST|_FAST)?(\d+|MAX|PTR)|R?SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT)_(MIN|MAX|WIDTH|C)"
)
_MARK = b"/* Written by jitdnn"
_HEADER = Template("""\
/* Written by jitdnn: $title
 *
 * It needs a $triple processor with $isa, and does not check that.
 */
#ifndef JITDNN_EXPORT_${name}_H
#define JITDNN_EXPORT_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef JITDNN_THREADS_DEFINED
#define JITDNN_THREADS_DEFINED
typedef void (*jitdnn_tasks)(void *frame, int64_t first, int64_t last, int64_t worker);

/* Your own threads. parallel_for must call tasks(frame, first, last, worker) for ranges that
 * cover [0, count) once, with 0 <= worker < workers and never one worker on two threads at a
 * time, and return when all is done. */
typedef struct jitdnn_threads {
    void (*parallel_for)(void *pool, jitdnn_tasks tasks, void *frame, int64_t count,
                         int64_t workers);
    void *pool;
    int64_t workers;
} jitdnn_threads;
#endif

/* The bytes of scratch for a call with so many workers; 1 if threads is NULL. */
size_t ${name}_scratch_bytes(int64_t workers);

/* Nothing is checked. Scratch may have any alignment, and serves one call at a time.
 *
$layouts
 */
void $name(
$parameters
    void *scratch,
    const jitdnn_threads *threads);

#ifdef __cplusplus
}
#endif

#endif
""")


def export(pd: object, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
    """Write the primitive as an object file at `path`, and a C header beside it. Gives both paths.

    The function is called `name`, or by default after the file. It takes `pd.inputs`, then
    `pd.outputs`, then scratch and optional threads. The code is for the instruction set of the
    descriptor's engine. `pd` may also be one of `ops.kernels`.
    """
    lowered = lowered_of("export", pd)
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentsError(f"export: expected a path, but got {type(path).__name__}")
    if (code_path := Path(path)).suffix not in (".o", ".obj"):
        raise InvalidArgumentsError(f"export: the path {str(path)!r} must end in .o or .obj")
    name = _checked_name(code_path.stem if name is None else name)
    header_path = _checked_header(code_path.with_suffix(".h"))
    kernel, target = lowered.kernel, lowered.kernel.target
    tensors = [p for p in lowered.parameters if p.name != "scratchpad"]
    tensors.sort(key=lambda parameter: parameter.is_output)
    tables = zip(kernel.tensors[len(tensors) :], lowered.tables, strict=True)
    ir = standalone_ir(
        kernel,
        name,
        [parameter.name for parameter in tensors],
        lowered.sizes,
        {tensor: array.tobytes() for tensor, array in tables},
        lowered.useful_workers,
    )
    header = _HEADER.substitute(
        name=name,
        title=f"{lowered.label.name} {lowered.label.problem}",
        triple=target.triple,
        isa=target.isa,
        layouts="\n".join(f" * {p.name}: {p.desc}, {p.desc.get_size()} bytes" for p in tensors),
        parameters="\n".join(map(_declaration, tensors)),
    )
    _write_all({code_path: llvm.object_code(ir, target), header_path: header.encode()})
    return code_path, header_path


def _checked_header(path: Path) -> Path:
    """The caller named only the object file, so a header of their own must not be lost."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(_MARK)) == _MARK:
                return path
        raise InvalidArgumentsError(f"export: {str(path)!r} exists, and jitdnn did not write it")
    return path


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,199}", name, re.ASCII):
        raise InvalidArgumentsError(
            f"export: {name!r} cannot name a C function; give up to 200 letters, digits and "
            "underscores that begin with a letter"
        )
    if name in _KEYWORDS.split() or _DEFINED.fullmatch(name):
        raise InvalidArgumentsError(
            f"export: {name!r} cannot name a C function, because C, C++ or the header reserves it; "
            "give another name"
        )
    if is_c_function(name):
        raise InvalidArgumentsError(
            f"export: {name!r} would replace the C library's function; give another name"
        )
    return name


def _declaration(parameter: Parameter) -> str:
    element = _C_TYPES.get(parameter.desc.data_type.name, "uint16_t")
    qualifier = "" if parameter.is_output else "const "
    return f"    {qualifier}{element} *{parameter.name},"


def _write_all(files: dict[Path, bytes]) -> None:
    """Replaces no file until every one has been written in full."""
    for path in filter(os.path.isdir, files):
        raise InvalidArgumentsError(f"export: {str(path)!r} is a folder")
    partial = {path: path.with_name(f"{path.name}.{os.getpid()}.partial") for path in files}
    try:
        with ExitStack() as clean_up:
            for path, content in files.items():
                with partial[path].open("xb") as file:
                    clean_up.callback(partial[path].unlink, missing_ok=True)
                    file.write(content)
            for path in files:
                partial[path].replace(path)
    except (OSError, ValueError) as failure:
        cause = getattr(failure, "strerror", failure)
        raise InvalidArgumentsError(f"export: cannot write {str(path)!r}: {cause}") from failure
