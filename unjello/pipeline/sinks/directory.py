"""An output directory whose files are replaced together, and whose other files are left alone."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from unjello.core.files import create_temporary_directory


def find_output_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the files that match `patterns`: relative paths in which "#" stands for six or more digits."""
    paths = []
    for pattern in map(Path, patterns):
        name_pattern = re.compile(re.escape(pattern.name).replace(r"\#", r"\d{6,}"))
        paths += [path for path in (directory / pattern.parent).glob("*") if name_pattern.fullmatch(path.name)]
    return paths


@contextmanager
def write_directory(directory: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary directory. If the block succeeds, its files replace those that match `patterns`."""
    with create_temporary_directory(directory if directory.exists() else directory.parent) as temporary_directory:
        yield temporary_directory
        if not directory.exists():
            temporary_directory.rename(directory)
            return
        new_paths = set()
        for path in [path for path in temporary_directory.rglob("*") if path.is_file()]:
            destination = directory / path.relative_to(temporary_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            new_paths.add(path.replace(destination))
        for path in set(find_output_files(directory, patterns)) - new_paths:
            path.unlink()
