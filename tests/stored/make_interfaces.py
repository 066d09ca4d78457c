"""Lists what other programs rely on: `PYTHONPATH=CHECKOUT python make_interfaces.py FOLDER`.

That is the fields of each command's JSON, and the C declarations of each kind of export.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import jitdnn
from jitdnn.cli import main

MODEL = '<ir_version: 8, opset_import: ["": 17]> net (float[3] x) => (float[3] y) {y = Relu(x)}'
# A plan's own fields are the planner's, and may change.
OPEN_FIELDS = "plan", "default_plan"


def fields(value, path=""):
    yield f"{path} = {value}" if path in (".version", ".format_version") else path
    if isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_FIELDS:
        for name, each in value.items():
            yield from fields(each, f"{path}.{name}")
    elif isinstance(value, list):
        for each in value:
            yield from fields(each, f"{path}[]")


def json_fields(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*line.split(), "--json"])
    return sorted(set(fields(json.loads(printed.getvalue()))) - {""})


def declarations(header):
    code = re.sub(r"/\*.*?\*/|#.*?\n", "", header.read_text(), flags=re.DOTALL)
    statements = re.findall(r"[^;{}]+;", code)
    return [" ".join(each.split()) for each in statements]


def bench():
    return json_fields("bench ip ic4oc4 --vs numpy --check --time 0.01")


def tune():
    return json_fields("tune ip ic5oc4 --time 0.01")


def bench_model():
    import onnx

    onnx.save(onnx.parser.parse_model(MODEL), "net.onnx")
    return json_fields("bench net.onnx --check --profile --time 0.01")


def exported_kernel():
    kind, matrix = jitdnn.matmul, jitdnn.memory.desc((4, 4), "f32")
    jitdnn.export(kind.primitive_desc(kind.desc(matrix, matrix, matrix), jitdnn.engine()), "net.o")
    return declarations(Path("net.h"))


def exported_program():
    weights = np.ones((4, 4), np.float32)
    jitdnn.export(jitdnn.jit(lambda x: x @ weights), "net.o", example=(weights,))
    return [*declarations(Path("net.h")), repr(Path("net.weights").read_bytes()[:8])]


if __name__ == "__main__":
    folder, makers = Path(sys.argv[1]).resolve(), [bench, tune, exported_kernel]
    if hasattr(jitdnn, "jit"):
        makers += [bench_model, exported_program]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        found = {maker.__name__: maker() for maker in makers}
    (folder / "interfaces.json").write_text(json.dumps(found, indent=1) + "\n")
