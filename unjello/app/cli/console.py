"""Terminal output: reports on stdout; notes, errors and progress on stderr."""

import re
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from unjello.core.progress import ProgressCallback

Report = dict[str, Any]

# Python parameters whose flag is not "--" followed by the parameter's name with hyphens.
_IRREGULAR_FLAGS = {
    "times_us": "--times",
    "imports": "--import",
    "use_next_frame": "--no-next-frame",
    "event_settings": "--event-set",
    "frame_settings": "--frame-set",
}
_PARAMETER_PATTERN = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`]*))?`")
_active_flags = set[str]()


@contextmanager
def use_flag_names(parser: ArgumentParser) -> Iterator[None]:
    """Within the block, messages show `parser`'s flags instead of the Python parameters. See `UnjelloError`."""
    _active_flags.update(re.findall(r"--[a-z0-9-]+", parser.format_usage()))
    try:
        yield
    finally:
        _active_flags.clear()


def replace_parameter_names(message: str) -> str:
    """Return `message` with each `name` or `name=value` that has a flag written as `--name` or `--name value`."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        flag = _IRREGULAR_FLAGS.get(name, "--" + name.replace("_", "-"))
        if flag not in _active_flags:
            return match[0]
        return flag if value in (None, "True", "False") else f"{flag} {value}"

    return _PARAMETER_PATTERN.sub(format_flag, message)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"unjello: {replace_parameter_names(note)}", file=sys.stderr)


def print_report(report: Report, indent: str = "") -> None:
    for key, value in report.items():
        if isinstance(value, dict):
            print(f"{indent}{key}:")
            print_report(value, indent + "  ")
        elif isinstance(value, list) and all(isinstance(line, str) for line in value):
            if value:
                print(f"{indent}{key}:", *map(replace_parameter_names, value), sep=f"\n{indent}  ")
        else:
            print(f"{indent}{key}: {'unknown' if value is None else value}")


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar on a terminal, and otherwise prints one line per stage."""
    from tqdm import tqdm

    with tqdm(total=100, leave=False, disable=None, delay=0.1, bar_format="{desc} {percentage:3.0f}% {bar}") as bar:
        seen_stages = set[str]()

        def update_progress(stage: str, fraction: float) -> None:
            if not bar.disable:
                bar.set_description_str(stage, refresh=False)
                bar.update(100 * fraction - bar.n)
            elif stage not in seen_stages:
                print(f"{stage}...", file=sys.stderr)
            seen_stages.add(stage)

        yield update_progress
