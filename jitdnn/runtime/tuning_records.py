"""The plans that tuning found, kept between processes: a JSON file for each problem and CPU.

They cost their owner time, so every later release must read them, and one that is of no use is
passed over but kept. The version is in the name too, so that two releases can share a folder.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from jitdnn.codegen.target import TARGETS, Target
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import cpu_model, ignoring_os_errors
from jitdnn.runtime import plan_revision, private_files
from jitdnn.runtime.settings import cache_directory

VERSION = 1
_LARGEST_RECORD = 1 << 20
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.v\d+\.(json|unreadable)(\.\w+\.partial)?")


def load(cache_key: str, target: Target) -> dict[str, int | str] | None:
    """The tuned plan for the problem with this `cache_key`, if there is a readable one.

    Dot products change no register or cache, so a plan tuned without them is the next best.
    """
    paths = _listing()
    isa: str | None = target.isa
    while paths and isa:
        subject = _subject(cache_key, isa, target.cpu)
        path = paths.get(_file_name(subject))
        if path and (plan := _plan_in(path, subject)) is not None:
            return plan
        isa = TARGETS[isa].extends
    return None


def exist() -> bool:
    """Whether `load` could find any. It is far quicker to ask than a cache key is to make."""
    return bool(_listing())


def store(cache_key: str, target: Target, plan: Mapping[str, int | str], **notes: Any) -> Path:
    """Keep a plan, with notes for people, in place of any earlier one."""
    subject = _subject(cache_key, target.isa, target.cpu)
    path = writable_folder() / _file_name(subject)
    record = {"version": VERSION, **subject, "plan": dict(plan), **notes}
    if path.exists() and _plan_in(path, subject) is None:
        path.replace(path.with_suffix(".unreadable"))
    private_files.write_whole(path, f"{json.dumps(record, indent=2)}\n".encode())
    plan_revision.advance()
    return path


def writable_folder() -> Path:
    """The records' folder, made if need be. Raises if a record there would be lost or ignored."""
    if (folder := _folder()) is None:
        raise InvalidArgumentsError("tune: the cache folder is off; set JITDNN_CACHE_DIR to one")
    with ignoring_os_errors():  # Made on the way to the other, it would not be private.
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    private_files.make_writable_folder(folder, f"tune: cannot keep records in {folder}")
    return folder


def count() -> int:
    """The number of records, of any version and CPU."""
    return sum(path.suffix == ".json" for path in private_files.files_in(_folder(), _OUR_FILE))


def clear() -> None:
    """Remove every record. Other files stay."""
    for path in private_files.files_in(_folder(), _OUR_FILE):
        with ignoring_os_errors():
            path.unlink()
    plan_revision.advance()


def _folder() -> Path | None:
    parent = cache_directory()
    return parent and parent / "tuned"


def _listing() -> Mapping[str, Path]:
    """The folder's files by name. Every new size asks, so they are listed only after a change."""
    folder = _folder_as_text(os.environ.get("JITDNN_CACHE_DIR"), plan_revision.current)
    if not os.access(folder, os.F_OK):
        return {}
    try:
        return _listed(folder, os.stat(folder).st_mtime_ns, plan_revision.current)
    except OSError:
        return {}


@lru_cache(maxsize=1)
def _folder_as_text(variable: str | None, revision: int) -> str:
    return str(_folder() or "")


@lru_cache(maxsize=1)
def _listed(folder: str, changed: int, revision: int) -> Mapping[str, Path]:
    return {path.name: path for path in private_files.files_in(Path(folder), _OUR_FILE)}


def _subject(cache_key: str, isa: str, cpu: str) -> dict[str, str]:
    # Not the thread count: results are the same bits at any count only under one plan.
    # Virtual machines give many CPUs one model name, so LLVM's name for it counts too.
    return {"cache_key": cache_key, "isa": isa, "cpu": f"{cpu_model()} ({cpu})"}


def _file_name(subject: Mapping[str, str]) -> str:
    return f"{hashlib.sha256(' '.join(subject.values()).encode()).hexdigest()}.v{VERSION}.json"


def _plan_in(path: Path, subject: Mapping[str, str]) -> dict[str, int | str] | None:
    try:
        record = json.loads(private_files.read_private(path, _LARGEST_RECORD) or b"null")
    except (ValueError, RecursionError):
        return None
    match record:
        case {"version": version, "plan": dict(plan)} if (
            version == VERSION
            and subject.items() <= record.items()
            and all(type(value) in (int, str) for value in plan.values())
        ):
            return plan
    return None
