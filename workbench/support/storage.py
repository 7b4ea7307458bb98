"""Writing files and folders whole or not at all, and never over something unasked."""

import json
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from workbench.support.errors import WorkbenchError

PathLike = str | os.PathLike[str]
SCRATCH = ".writing-"  # how the names of unfinished drafts begin


def as_path(path: PathLike) -> Path:
    """With "~" expanded. Unlike Path.expanduser, it leaves a name such as "~draft.csv" as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def shareable_name(name: str) -> str:
    """A model's name for a file that may be published: a folder gives only its last part."""
    path = as_path(name)
    if path.is_absolute() or os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _distinct_tail(path.resolve(), [])
    return name


def shareable_names(names: list[str]) -> list[str]:
    """An absolute path keeps only as many of its last parts as tell it from the others."""
    shortened = []
    for name in names:
        if Path(name).is_absolute():
            others = [Path(other) for other in names if other != name]
            shortened.append(_distinct_tail(Path(name), others))
        else:
            shortened.append(name)
    return shortened


def _distinct_tail(path: Path, others: list[Path]) -> str:
    """The fewest last parts of a path in which none of the others ends."""
    for count in range(1, len(path.parts)):
        tail = path.parts[-count:]
        if all(other.parts[-count:] != tail for other in others):
            return "/".join(tail)
    return "/".join(path.parts)


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "workbench"
    return as_path(os.environ.get("WORKBENCH_CACHE") or home)


def check_writable(path: PathLike, *, overwrite: bool = False, folder: bool = False) -> Path:
    """Fails now for a path that `atomic_write` would fail on, so that long work need not come first."""
    try:
        # A link to an empty folder is filled, not replaced.
        target = as_path(path).resolve() if folder else as_path(path)
        if folder:
            _check_new_folder(target)
        else:
            _check_new_file(target, overwrite)
        parent = _nearest_existing(target.absolute().parent)
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise WorkbenchError(f"Cannot write {target}: {parent} is not a writable folder. Choose another place.")
    except OSError as error:
        raise WorkbenchError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
    return target


def _check_new_folder(path: Path) -> None:
    if path == Path.cwd() or os.path.ismount(path):  # neither can be replaced by a rename
        raise WorkbenchError(f"{path} is the working folder or a mount point. Name a new folder inside it.")
    is_empty_folder = path.is_dir() and not any(path.iterdir())
    if path.exists() and not is_empty_folder:
        raise WorkbenchError(f"{path} already exists. Choose a new or empty folder.")


def _check_new_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise WorkbenchError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise WorkbenchError(f"{path} already exists. Choose another name, or pass overwrite=True (--overwrite).")


def _nearest_existing(path: Path) -> Path:
    """The path itself, or else the nearest folder above it that exists."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())


@contextmanager
def atomic_write(path: PathLike, *, overwrite: bool = False, folder: bool = False) -> Iterator[Path]:
    """A temporary path, which becomes `path` if the block ends without an error."""
    path = check_writable(path, overwrite=overwrite, folder=folder)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(path.parent)
        scratch = Path(tempfile.mkdtemp(prefix=f"{_draft_prefix()}{os.getpid()}-", dir=path.parent))
        try:
            draft = scratch / (path.name or "draft")
            yield draft
            check_writable(path, overwrite=overwrite, folder=folder)
            if folder and path.is_dir():
                path.rmdir()  # it is empty, and Windows cannot rename over a folder
            draft.replace(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except Exception as error:
        if not is_disk_error(error):
            raise
        raise WorkbenchError(f"Cannot write {path}: {error}. Check the free space and the permissions.") from error


def _draft_prefix() -> str:
    """How this machine's drafts are named. The process number that follows means nothing on another machine."""
    return f"{SCRATCH}{zlib.crc32(platform.node().encode()):08x}-"


def _clear_abandoned(folder: Path) -> None:
    """Deletes the drafts of processes that were killed as they wrote."""
    for draft in folder.glob(f"{_draft_prefix()}*"):
        process = draft.name.removeprefix(_draft_prefix()).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(draft, ignore_errors=True)


def is_disk_error(error: Exception) -> bool:
    """safetensors and tokenizers report the system's errors under types of their own."""
    return isinstance(error, OSError) or ("(os error " in str(error) and not isinstance(error, WorkbenchError))


def check_space(path: Path, needed: int) -> None:
    free = shutil.disk_usage(_nearest_existing(path)).free
    if needed > free:
        raise WorkbenchError(
            f"Cannot write {path}: it needs {needed / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free. "
            "Free some space, or choose another disk."
        )


def write_json(path: PathLike, content: object, *, overwrite: bool = False, **style: Any) -> Path:
    with atomic_write(path, overwrite=overwrite) as draft:
        draft.write_text(json.dumps(content, **style) + "\n", "utf-8", "backslashreplace")
    return as_path(path)
