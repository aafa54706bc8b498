"""Validate and shorten paths, and replace files atomically."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from posthoc_uq._utils.types import PathLike


def check_output_path(path: PathLike) -> Path:
    """Return `path` with symbolic links resolved, or raise if it cannot be written."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a directory.")
    if target.is_file() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is read-only.")
    if not _is_special_file(path) and not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write {path}: the directory {target.parent} is read-only.")
    return target


def _is_special_file(path: PathLike) -> bool:
    return Path(path).exists() and not Path(path).is_file()


@contextlib.contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` unless an exception is raised."""
    target = check_output_path(path)
    if _is_special_file(path):  # A pipe or a device cannot be replaced.
        yield Path(path)
        return
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        temporary_path.touch()
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def shorten_path(path: PathLike) -> str:
    """Return `path` relative to the working directory or, if it is outside, its last component."""
    absolute = Path(os.path.abspath(path))
    is_inside = absolute.is_relative_to(Path.cwd())
    return absolute.relative_to(Path.cwd()).as_posix() if is_inside else absolute.name


def shorten_model_name(name: str) -> str:
    """Return `name`, shortened if it is the path of a model's directory."""
    path = name.removeprefix("local-dir:")
    return name.removesuffix(path) + shorten_path(path) if os.path.isdir(path) else name
