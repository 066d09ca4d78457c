"""Errors, keys, engines and attributes."""

import pickle

import pytest

from jitdnn.core import keys
from jitdnn.core.attributes import Attributes, primitive_attr
from jitdnn.core.engine import engine, stream
from jitdnn.core.errors import (
    InvalidArgumentsError,
    OutOfMemoryError,
    UnimplementedError,
    error,
    status,
)


@pytest.mark.parametrize(
    ("raised", "builtin", "code"),
    [
        (error(status.runtime_error, "why"), Exception, status.runtime_error),
        (InvalidArgumentsError("why"), ValueError, status.invalid_arguments),
        (UnimplementedError("why"), NotImplementedError, status.unimplemented),
        (OutOfMemoryError("why"), MemoryError, status.out_of_memory),
    ],
)
def test_errors_survive_pickling(raised, builtin, code):
    copy = pickle.loads(pickle.dumps(raised))
    assert type(copy) is type(raised)
    assert isinstance(copy, builtin)
    assert (copy.status, copy.message, str(copy)) == (code, "why", "why")


def test_every_key_is_exported_and_gradients_are_128_above():
    assert set(keys.__all__) == {name for name in vars(keys) if name.isupper()}
    for name in keys.__all__:
        if name.startswith("DIFF_") and name not in ("DIFF_SCALE", "DIFF_SHIFT"):
            assert getattr(keys, name) == getattr(keys, name.removeprefix("DIFF_")) + 128
    assert (keys.DIFF_SCALE, keys.DIFF_SHIFT) == (255, 256), "oneDNN's own exceptions"
    assert keys.ATTR_MULTIPLE_POST_OP(1) | keys.SRC_1 == 32770


def test_engines_compare_by_instruction_set():
    assert engine() == engine(engine.kind.cpu, 0) != engine(isa="neon")
    assert engine.get_count(engine().get_kind()) == 1
    assert stream(engine(isa="avx2")).wait().get_engine().isa == "avx2"


@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (lambda: engine(engine.kind.gpu, 0), "gpu"),
        (lambda: engine(engine.kind.cpu, 1), "index 1"),
        (lambda: engine(isa="mmx"), "'mmx'"),
        (lambda: stream("cpu"), "got str"),
    ],
)
def test_other_engines_are_refused(create, cause):
    with pytest.raises(InvalidArgumentsError, match=cause):
        create()


def test_frozen_attributes_do_not_follow_later_changes():
    attr = primitive_attr()
    before = attr._values
    attr.set_flush_subnormals(False)
    assert before == Attributes(flush_subnormals=True)
    assert attr._values.thawed().get_flush_subnormals() is False
