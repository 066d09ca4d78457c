"""Files that only this user can have written, and that are never seen half written."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from jitdnn.core.system import others_can_write


def read_private(path: Path) -> bytes | None:
    """A file's bytes, unless it cannot be read or another user could have written it."""
    with suppress(OSError):
        if not others_can_write(path.parent.stat()):
            with path.open("rb") as file:
                if not others_can_write(os.fstat(file.fileno())):
                    return file.read()
    return None


def write_whole(path: Path, content: bytes) -> None:
    """Write a file for this user alone, so that a reader sees all of it or none."""
    handle, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def check_writable(folder: Path) -> None:
    """Raise an `OSError` if no file can be made in the folder."""
    tempfile.TemporaryFile(dir=folder).close()


def files_in(folder: Path | None, names: re.Pattern[str]) -> list[Path]:
    """The files whose names match, if the folder can be listed."""
    if folder is not None:
        with suppress(OSError):
            return [path for path in folder.iterdir() if names.fullmatch(path.name)]
    return []
