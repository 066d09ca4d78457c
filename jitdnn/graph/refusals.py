"""The errors of tracing, each of which shows the user's line."""

import inspect
import os
import traceback
from pathlib import Path

import numpy as np

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError

_LIBRARIES = f"{Path(__file__).parents[1]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}"


def unsupported(what: str, advice: str = "") -> UnimplementedError:
    advice = f"; {advice}" if advice else ""
    return UnimplementedError(f"{what} is not supported on traced arrays{advice}\n{users_line()}")


def escape_error() -> InvalidArgumentsError:
    return InvalidArgumentsError(
        "a traced array is used outside the call that traced it; return it from the function "
        f"instead of storing it\n{users_line()}"
    )


def users_line() -> str:
    """The innermost line on the stack that is neither jitdnn's nor NumPy's."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return "".join(traceback.format_stack(frame, limit=1)).rstrip()
    return ""
