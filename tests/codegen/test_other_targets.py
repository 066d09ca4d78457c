"""Code for machines that the tests are not running on."""

import re
from dataclasses import replace
from unittest import mock

import pytest

import jitdnn
from jitdnn.codegen.kernel import generate
from jitdnn.codegen.target import TARGETS
from jitdnn.reference import inner_product
from jitdnn.runtime import host, llvm
from tests.check import check, convolution_desc, inner_product_desc
from tests.targets import typical

ANY = ("any",) * 3
LAYER = "forward", (8, 64, 28, 28), 64, 3, 1, 0, 1
MACOS, WINDOWS = "apple-darwin23.0.0", "pc-windows-msvc"


@pytest.mark.parametrize(
    "made",
    [
        inner_product_desc("forward", (128, 512), 512, ANY),
        convolution_desc(*LAYER, tags=ANY),
        convolution_desc(*LAYER, tags=ANY, algorithm="winograd"),
    ],
    ids=["inner product", "direct", "winograd"],
)
def test_neon_multiplies_by_lane_without_spills(made):
    pd = typical(*made[:2], "neon")
    # The transform back from Winograd's points holds more values than NEON has registers.
    assert not any(loop.spills for loop in pd.hot_loops() if "transform_dst" not in loop.function)
    loops = [loop for loop in pd.hot_loops() if "transform" not in loop.function]
    by_lane = re.findall(r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]", pd.assembly())
    assert len(by_lane) == sum(loop.fmas for loop in loops) > 0
    assert not any(loop.stores for loop in loops)
    # A tile of a single row, which takes what is left over, has no operand to share.
    assert all(loop.fmas >= 2 * loop.loads for loop in loops if loop.fmas > 4)


def layer_for(target):
    kind, desc = inner_product_desc("forward", (13, 37), 21)
    with mock.patch.object(host, "host_target", return_value=target):
        return kind, kind.primitive_desc(desc, jitdnn.engine())


@pytest.mark.parametrize("isa", ["avx2", "neon"])
@pytest.mark.parametrize(("system", "magic"), [(MACOS, b"\xcf\xfa\xed\xfe"), (WINDOWS, b"\x7fELF")])
def test_objects_for_other_systems_load_and_export_their_functions(isa, system, magic):
    target = replace(TARGETS[isa], system=system)
    code = llvm.object_code(generate(layer_for(target)[1].__lowered__.kernel).llvm_ir, target)
    assert code.startswith(magic)
    loaded = llvm.LoadedObject(code, target)
    assert loaded.address("run")
    assert loaded.address("scratch_bytes")


@pytest.mark.parametrize("isa", ["avx2", "neon"])
@pytest.mark.parametrize(("system", "probes"), [(MACOS, set()), (WINDOWS, {"__chkstk"})])
def test_a_large_frame_needs_only_the_probe_that_windows_exports(isa, system, probes):
    target = replace(TARGETS[isa], system=system)
    ir = f"""target triple = "{target.triple}"
        define void @large(ptr %use) nounwind {{
            %frame = alloca [20000 x i8]
            call void %use(ptr %frame)
            ret void
        }}"""
    assert set(re.findall(r"\w*chkstk\w*", llvm.assembly(ir, target))) == probes


def test_a_macos_object_computes_the_right_values():
    """Its calling convention is that of Linux, as far as kernels use it."""
    check(*layer_for(replace(host.host_target(), system=MACOS)), inner_product.forward)
