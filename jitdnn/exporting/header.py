"""The C header of an export."""

import json
from collections.abc import Mapping, Sequence
from string import Template
from typing import NamedTuple

from jitdnn.codegen.target import Target
from jitdnn.core.data_types import data_type

_C_TYPES = {
    data_type.undef: "void",
    data_type.f32: "float",
    data_type.f64: "double",
    data_type.f16: "uint16_t",
    data_type.bf16: "uint16_t",
    data_type.boolean: "uint8_t",
    data_type.s4: "uint8_t",
    data_type.u4: "uint8_t",
}
MARK = b"/* Written by jitdnn"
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

$macros/* The bytes of scratch for a call with so many workers; 1 if threads is NULL. */
size_t ${name}_scratch_bytes(int64_t workers);

/* $remarks
 * Scratch may have any alignment, and serves one call at a time.
 *
$layouts
 */
$returns $name(
$parameters
    void *scratch,
    const jitdnn_threads *threads);

#ifdef __cplusplus
}
#endif

#endif
""")


class Argument(NamedTuple):
    name: str
    dtype: data_type
    is_output: bool
    description: str

    @property
    def declaration(self) -> str:
        sign, bits = self.dtype.name[0], self.dtype.name[1:]
        element = _C_TYPES.get(self.dtype, f"{'u' * (sign == 'u')}int{bits}_t")
        return f"    {'' if self.is_output else 'const '}{element} *{self.name},"


def header(
    name: str,
    title: str,
    target: Target,
    arguments: Sequence[Argument],
    remarks: str = "Nothing is checked.",
    returns: str = "void",
    numbers: Mapping[str, int] | None = None,
) -> bytes:
    """Each of the `numbers` becomes a macro."""
    macros = "".join(f"#define {name}_{key} {value}\n" for key, value in (numbers or {}).items())
    return _HEADER.substitute(
        name=name,
        title=title,
        triple=target.triple,
        isa=target.isa,
        macros=macros and f"{macros}\n",
        remarks=remarks.replace("\n", "\n * "),
        layouts="\n".join(f" * {each.name}: {each.description}" for each in arguments),
        returns=returns,
        parameters="\n".join(each.declaration for each in arguments),
    ).encode()


def quoted(text: str) -> str:
    """A user's name for something, in a form that can neither end a comment nor begin one."""
    return json.dumps(text).replace("*", "\\u002a").replace("??", "?\\u003f")
