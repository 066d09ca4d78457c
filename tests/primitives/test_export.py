import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from string import Template

import numpy as np
import pytest

import jitdnn
from jitdnn import memory
from jitdnn.cli import main
from jitdnn.codegen.target import TARGETS
from jitdnn.exporting.files import _checked_name
from jitdnn.runtime import llvm
from tests.check import convolution_desc, desc_of, describe, inner_product_desc, random_values

# Reads the inputs from stdin, and writes the outputs twice: from one thread, and from three.
PROGRAM = Template("""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "layer.h"

struct share { jitdnn_tasks tasks; void *frame; int64_t first, last, worker; };

static void *work(void *given) {
    struct share *s = given;
    s->tasks(s->frame, s->first, s->last, s->worker);
    return NULL;
}

static void parallel_for(void *calls, jitdnn_tasks tasks, void *frame, int64_t n, int64_t workers) {
    pthread_t threads[3];
    struct share shares[3];
    ++*(int *)calls;
    for (int64_t w = 0; w < workers; w++) {
        shares[w] = (struct share){tasks, frame, n * w / workers, n * (w + 1) / workers, w};
        pthread_create(&threads[w], NULL, work, &shares[w]);
    }
    for (int64_t w = 0; w < workers; w++) pthread_join(threads[w], NULL);
}

int main(void) {
    size_t sizes[] = {$sizes}, count = sizeof sizes / sizeof *sizes;
    void *t[16];
    int calls = 0;
    jitdnn_threads three = {parallel_for, &calls, 3};
    for (size_t i = 0; i < count; i++) {
        t[i] = malloc(sizes[i]);
        if (i < $inputs && fread(t[i], 1, sizes[i], stdin) != sizes[i]) return 1;
    }
    for (int pass = 0; pass < 2; pass++) {
        char *scratch = malloc(layer_scratch_bytes(pass ? 3 : 1) + 1);
        for (size_t i = $inputs; i < count; i++) memset(t[i], 0, sizes[i]);
        layer($arguments, scratch + 1, pass ? &three : NULL);
        for (size_t i = $inputs; i < count; i++) fwrite(t[i], 1, sizes[i], stdout);
        free(scratch);
    }
    return calls ? 0 : 2;
}
""")


def fused_convolution():
    kind, desc, _ = convolution_desc("forward", (2, 24, 20, 20), 40, 3, algorithm="winograd")
    ops, attr = jitdnn.post_ops(), jitdnn.primitive_attr()
    ops.append_binary(jitdnn.algorithm.binary_add, memory.desc((1, 40, 1, 1), "f32"))
    attr.set_post_ops(ops)
    attr.set_output_scales(2, np.arange(40))
    return kind, describe(kind, desc, attr=attr)


def gradient():
    kind, desc = inner_product_desc("backward_weights", (70, 300), 90, ("any",) * 3, "bf16")
    return kind, describe(kind, desc)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("make", [fused_convolution, gradient])
def test_a_c_program_gets_the_same_bits(tmp_path, make):
    kind, pd = make()
    args = {key: memory(desc_of(pd, key), jitdnn.engine()) for key in pd.inputs + pd.outputs}
    for key in pd.inputs:
        args[key].write(random_values(desc_of(pd, key), np.random.default_rng(key)))
    kind(pd)(args)
    raw = [tensor.get_data_handle().tobytes() for tensor in args.values()]

    assert jitdnn.export(pd, tmp_path / "layer.o") == (tmp_path / "layer.o", tmp_path / "layer.h")
    source = PROGRAM.substitute(
        sizes=", ".join(str(len(each)) for each in raw),
        inputs=len(pd.inputs),
        arguments=", ".join(f"t[{i}]" for i in range(len(raw))),
    )
    (tmp_path / "main.c").write_text(source)
    command = "cc -std=c99 -Wall -Wextra -Werror -pthread main.c layer.o -o main"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    given, expected = b"".join(raw[: len(pd.inputs)]), b"".join(raw[len(pd.inputs) :])
    assert subprocess.check_output([tmp_path / "main"], input=given) == 2 * expected


def test_the_command_exports_for_another_cpu_and_keeps_a_problems_name_out(tmp_path):
    problem = 'mb2ic8oc8_n"*/ #error"'
    assert main(["export", "ip", problem, "--isa=neon", "--name=f", f"-o{tmp_path}/a b.o"]) == 0
    elf_machine_aarch64 = 183
    assert (tmp_path / "a b.o").read_bytes()[18] == elf_machine_aarch64
    header = (tmp_path / "a b.h").read_text()
    assert "void f(\n    const float *src," in header
    assert "#error" not in header
    assert main(["export", "ip", "mb2ic8oc8", "--dir=fwd,bwd_d", f"-o{tmp_path}/b.o"]) == 2


@pytest.mark.parametrize(
    ("path", "name", "message"),
    [
        ("layer.c", None, "must end in .o"),
        ("my-layer.o", None, "cannot name a C function"),
        ("layer.o", "int", "cannot name a C function"),
        ("layer.o", "f(); g", "cannot name a C function"),
        ("tanh.o", None, "the C library's function"),
        ("size_t.o", None, "cannot name a C function"),
        ("layer.o", "SIZE_MAX", "reserves it"),
        ("layer.o", "decltype", "reserves it"),
        ("missing/layer.o", None, "cannot write .*No such file"),
        ("taken.o", None, "taken.h' is a folder"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, path, name, message):
    (tmp_path / "taken.h").mkdir()
    pd = describe(*inner_product_desc("forward", (2, 8), 8))
    with pytest.raises(jitdnn.InvalidArgumentsError, match=message):
        jitdnn.export(pd, tmp_path / path, name)
    assert [each.name for each in tmp_path.iterdir()] == ["taken.h"]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("language", ["-xc -std=gnu2x -D_GNU_SOURCE", "-xc++ -std=gnu++20"])
def test_no_word_that_the_compiler_sees_in_the_header_can_break_it(tmp_path, language):
    _, header = jitdnn.export(describe(*inner_product_desc("forward", (2, 8), 8)), tmp_path / "f.o")
    compiler, text = ["c++", *language.split(), "-"], header.read_text()
    seen = subprocess.check_output([*compiler, "-E", "-dD"], input=text, text=True)
    accepted = []
    for word in sorted(set(re.findall(r"\w+", seen)) - {"f_scratch_bytes"}):
        with suppress(jitdnn.InvalidArgumentsError):
            accepted.append(_checked_name(word))
    assert "scratch" in accepted
    headers = "".join(re.sub(r"(?<=[ _])f(?=[(_])", name, text) for name in accepted)
    subprocess.run([*compiler, "-fsyntax-only"], input=headers, text=True, check=True)


@pytest.mark.parametrize(
    ("system", "magic"), [("pc-windows-msvc", b"\x7fELF"), ("apple-darwin", b"\xcf\xfa\xed\xfe")]
)
def test_other_systems_get_the_format_that_the_manual_names(system, magic):
    target = replace(TARGETS["sse2"], system=system)
    assert llvm.object_code(f'target triple = "{target.triple}"', target).startswith(magic)


def test_it_replaces_its_own_header_and_no_other(tmp_path):
    pd = describe(*inner_product_desc("forward", (0, 8), 8))
    _, header = jitdnn.export(pd, tmp_path / "layer.o")
    jitdnn.export(pd, tmp_path / "layer.o", "other")
    assert "void other(" in header.read_text()
    header.write_text("mine")
    with pytest.raises(jitdnn.InvalidArgumentsError, match="jitdnn did not write it"):
        jitdnn.export(pd, tmp_path / "layer.o")
    assert header.read_text() == "mine"
