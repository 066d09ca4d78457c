"""The exceptions that jitdnn raises."""

from contextlib import suppress
from numbers import Real
from typing import Any

from jitdnn.core.enums import NamedEnum


class status(NamedEnum):
    """DNNL's status codes."""

    success = 0
    out_of_memory = 1
    invalid_arguments = 2
    unimplemented = 3
    iterator_ends = 4
    runtime_error = 5
    not_required = 6


class error(Exception):
    """The base of jitdnn's exceptions: a `status` and a `message`."""

    def __init__(self, status: status, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments, so unpickling must bypass the constructor.
        return _blank, (type(self),), {**vars(self), "args": self.args}


class InvalidArgumentsError(error, ValueError):
    """A descriptor, argument or setting is wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(status.invalid_arguments, message)


class UnimplementedError(error, NotImplementedError):
    """The request is valid, but jitdnn cannot carry it out."""

    def __init__(self, message: str) -> None:
        super().__init__(status.unimplemented, message)


class OutOfMemoryError(error, MemoryError):
    """A buffer could not be allocated."""

    def __init__(self, message: str) -> None:
        super().__init__(status.out_of_memory, message)


class speaking_of:
    """Starts the message of any error with the name that the caller knows, such as a function's."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if isinstance(failure, (InvalidArgumentsError, UnimplementedError)):
            raise type(failure)(f"{self._subject}: {failure.message}") from None


def checked_number(subject: str, value: object) -> float:
    """`value` as a float, if it is a real number other than NaN."""
    with suppress(OverflowError):
        if isinstance(value, Real) and value == value:
            return float(value) + 0.0  # Minus zero equals zero, so it must hash and print alike.
    raise InvalidArgumentsError(f"{subject} must be a number, but got {value!r}")


def _blank(kind: type[error]) -> error:
    return Exception.__new__(kind)
