"""Compiled code, kept between processes.

An entry is one file: a checksum, then the payload. Entries get executed, so only those that no
other user could have written are read. Whatever goes wrong here costs a compile and no more.
"""

import hashlib
import os
import re
import time
from pathlib import Path

import llvmlite
from llvmlite.binding import llvm_version_info

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import ignoring_os_errors, others_can_write
from jitdnn.runtime.private_files import files_in, make_writable_folder, read_private, write_whole
from jitdnn.runtime.settings import cache_directory, cache_limit

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.partial)?")
_LARGEST_ENTRY = 64 << 20  # hundreds of times a usual kernel
_LOOKS_PER_FILLING = 16
# For a folder and its limit, the bytes that this process may write before it looks again.
_room: dict[tuple[Path, int], int] = {}


def _fingerprint(package: Path) -> bytes | None:
    """A hash of all that turns a key into code, or None if the source cannot be read."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm_version_info}".encode())
    sources = sorted(package.rglob("*.py"))
    try:
        for path in sources:
            digest.update(os.fsencode(path.relative_to(package)) + b"\0" + path.read_bytes())
    except OSError:
        return None
    return digest.digest() if sources else None


# Taken at import: after an upgrade, the files no longer describe the code that is running.
_FINGERPRINT = _fingerprint(Path(__file__).parents[1])


def load(key: str) -> bytes | None:
    """What was stored under `key`, if it is still there and intact."""
    if (path := _entry_path(key)) is None:
        return None
    content = read_private(path, _LARGEST_ENTRY) or b""
    checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    if checksum != _checksum(path, payload):
        return None
    with ignoring_os_errors():
        os.utime(path)  # Eviction goes by this time.
    return payload


def store(key: str, payload: bytes) -> None:
    """Keep `payload` under `key`, if the folder allows it."""
    if (path := _entry_path(key)) is None:
        return
    with ignoring_os_errors():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not others_can_write(path.parent.stat()):
            _make_room(path.parent, len(payload) + _CHECKSUM_SIZE)
            write_whole(path, _checksum(path, payload) + payload)


def writable_folder(caller: str) -> Path:
    """The folder, made if need be. Raises if an entry there would be lost or ignored."""
    if (folder := cache_directory()) is None:
        raise InvalidArgumentsError(
            f"{caller}: the cache folder is off; set JITDNN_CACHE_DIR to one"
        )
    refusal = f"{caller}: cannot keep code in {folder}"
    if _FINGERPRINT is None:
        raise InvalidArgumentsError(f"{refusal}: jitdnn is installed without its source files")
    make_writable_folder(folder, refusal)
    return folder


def usage() -> tuple[int, int]:
    """The number of entries, and the bytes that they take."""
    sizes = []
    for path in files_in(cache_directory(), _OUR_FILE):
        with ignoring_os_errors():  # another process may be clearing the cache
            if path.suffix == ".kernel":
                sizes.append(path.stat().st_size)
    return len(sizes), sum(sizes)


def clear() -> None:
    """Remove the entries, and what killed writers left behind. Other files stay."""
    for path in files_in(cache_directory(), _OUR_FILE):
        with ignoring_os_errors():
            path.unlink()


def describe_folder() -> str:
    """Where the cache is, and why it is not in use if it is not."""
    if (folder := cache_directory()) is None:
        return "off"
    with ignoring_os_errors():
        if others_can_write(folder.stat()):
            return f"{folder} (not used, as other users can write it)"
        if not os.access(folder, os.X_OK):
            return f"{folder} (not used, as this user may not read it)"
    entries = [path for path in files_in(folder, _OUR_FILE) if path.suffix == ".kernel"]
    if unusable := sum(read_private(path, _LARGEST_ENTRY) is None for path in entries):
        return f"{folder} (entries that this user may not read, or others can write: {unusable})"
    return str(folder)


def _make_room(folder: Path, size: int) -> None:
    """Removes the entries used least lately. One look at the folder makes room for many writes."""
    limit = cache_limit()
    room = _room.get((folder, limit), 0) - size
    if room < 0:
        files = []
        for path in files_in(folder, _OUR_FILE):
            with ignoring_os_errors():
                files.append((path.stat(), path))
        room, kept = limit // _LOOKS_PER_FILLING, size
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            kept += status.st_size
            is_abandoned = path.suffix == ".partial" and status.st_mtime < time.time() - 3600
            if is_abandoned or kept + room > limit:
                with ignoring_os_errors():
                    path.unlink()
    _room[folder, limit] = room


def _entry_path(key: str) -> Path | None:
    folder = cache_directory()
    if folder is None or _FINGERPRINT is None:
        return None
    return folder / f"{hashlib.sha256(_FINGERPRINT + key.encode()).hexdigest()}.kernel"


def _checksum(path: Path, payload: bytes) -> bytes:
    # The name stands for the key, so an entry under another's name counts as damaged.
    return hashlib.sha256(path.name.encode() + payload).digest()
