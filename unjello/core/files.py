"""Atomic output, and the checks that keep an output from replacing an input or an earlier result."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from unjello.core.errors import UnjelloError

# In the metadata of every video and PNG file that Unjello writes, so that it is not mistaken for a camera's frames.
OUTPUT_COMMENT = "Corrected by Unjello"
_TEMPORARY_PREFIX = ".unjello-"
_TEMPORARY_ID_LENGTH = 8
_FILE_SUFFIX_PATTERN = re.compile(r"\.([a-z][a-z0-9]*|3gp|3g2|7z|26[45])", re.IGNORECASE)  # not "take.2" or "at_0.5"


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, from which files can be moved into place atomically.

    The directory is locked while in use. Unlocked ones in `parent` belong to killed processes and are removed.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for lock_path in parent.glob(_TEMPORARY_PREFIX + "[0-9a-f]" * _TEMPORARY_ID_LENGTH + ".lock"):
        with suppress(OSError), _own_directory(lock_path.with_suffix(""), blocking=False):  # in use, or not ours
            pass
    directory = parent / (_TEMPORARY_PREFIX + secrets.token_hex(_TEMPORARY_ID_LENGTH // 2))
    with _own_directory(directory, blocking=True):
        directory.mkdir()
        yield directory


@contextmanager
def _own_directory(directory: Path, blocking: bool) -> Iterator[None]:
    """Lock `directory` for the block and then delete it. Unless `blocking`, raise TimeoutError if it is locked."""
    from filelock import FileLock

    lock_path = directory.with_name(directory.name + ".lock")
    lock = FileLock(lock_path, blocking=blocking, thread_local=False)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        lock_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    with create_temporary_directory(path.parent) as directory:
        yield directory / path.name
        (directory / path.name).replace(path)


def check_output_file(
    path: Path, overwrite: bool, input_paths: Iterable[Path | None] = (), suffixes: Collection[str] = ()
) -> None:
    """Raise unless the file `path` may be written. If `suffixes` (lower case) is given, `path` must have one."""
    check_not_input(path, input_paths)
    if path.is_dir():
        raise UnjelloError(f"The output {path} is a directory; expected a file.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UnjelloError(f"The output {path} must end in {' or '.join(suffixes)}.")
    _check_parents(path)
    check_overwrite(path, overwrite)


def check_output_directory(
    directory: Path,
    overwrite: bool,
    input_paths: Iterable[Path | None] = (),
    replaced_paths: Iterable[Path] = (),
    file_suffixes: Collection[str] = (),
) -> None:
    """Raise unless `directory` may be written to, replacing or deleting those of `replaced_paths` that exist.

    `file_suffixes` are the file formats that the caller also supports, for the error message.
    """
    inputs = [path for path in input_paths if path and path.exists()]
    if not directory.exists():
        if _FILE_SUFFIX_PATTERN.fullmatch(directory.suffix):
            raise UnjelloError(
                f"The output {directory} has the unsupported suffix {directory.suffix}. Expected "
                f"{' or '.join([*file_suffixes, 'a directory'])}; to use this name for a directory, create it first."
            )
        _check_parents(directory)
        return
    if any(map(directory.samefile, inputs)):
        raise UnjelloError(f"The output {directory} is an input of this run. Choose another path.")
    if not directory.is_dir():
        raise UnjelloError(f"The output {directory} is a file; expected a directory.")
    existing_paths = [path for path in replaced_paths if path.exists()]
    for path in existing_paths:
        check_not_input(path, inputs)
    if existing_paths:
        check_overwrite(min(existing_paths), overwrite)


def check_not_input(path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise if replacing `path` would destroy one of `input_paths`, under any name or link."""
    if not path.exists():
        return
    for input_path in input_paths:
        if input_path and input_path.exists():
            ancestors = input_path.resolve().parents if path.is_dir() else ()
            if any(map(path.samefile, (input_path, *ancestors))):
                raise UnjelloError(f"The output {path} would replace {input_path}, an input. Choose another path.")


def check_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UnjelloError(f"{path} already exists. Choose another path, or pass `overwrite=True`.")


def _check_parents(path: Path) -> None:
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not ancestor.is_dir():
        raise UnjelloError(f"Cannot create {path}: {ancestor} is not a directory.")


def find_unused_path(path: Path) -> Path:
    """Return `path`, or the first of NAME-2, NAME-3... that does not exist."""
    candidates = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def fingerprint(*paths: Path) -> str:
    """Return a cache key that changes with the location, size or modification time of any of `paths`."""
    attributes = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(attributes).encode()).hexdigest()[:32]
