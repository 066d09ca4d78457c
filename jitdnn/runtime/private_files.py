"""Files that only this user can have written, and that are never seen half written."""

import functools
import os
import re
import stat
import tempfile
from pathlib import Path

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import ignoring_os_errors, others_can_write

# An opener that is written in Python would lose its descriptor to an interrupt.
_open_for_this_user = functools.partial(os.open, mode=0o600)


def read_private(path: Path, most_bytes: int) -> bytes | None:
    """A plain file's bytes, unless it is too long or another user could have written it."""
    with ignoring_os_errors():
        # Opening a FIFO would wait for its other end.
        if not others_can_write(path.parent.stat()) and stat.S_ISREG(path.stat().st_mode):
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if status.st_size <= most_bytes and not others_can_write(status):
                    return file.read(status.st_size)
    return None


def write_whole(path: Path, content: bytes) -> None:
    """Write a file for this user alone, so that a reader sees all of it or none."""
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=_open_for_this_user) as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def make_writable_folder(folder: Path, refusal: str) -> None:
    """Raises, with a message that starts so, if a file there would be lost or never read."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # Raises unless files can be made there.
    except OSError as failure:
        raise InvalidArgumentsError(f"{refusal}: {failure.strerror}") from failure
    if others_can_write(folder.stat()):
        raise InvalidArgumentsError(f"{refusal}: others can write it")


def files_in(folder: Path | None, names: re.Pattern[str]) -> list[Path]:
    """The files whose names match, if the folder can be listed."""
    if folder is not None:
        with ignoring_os_errors():
            return [path for path in folder.iterdir() if names.fullmatch(path.name)]
    return []
