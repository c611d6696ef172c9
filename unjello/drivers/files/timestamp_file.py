"""Reads frame timestamps, trigger edges and IMU samples from text tables."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PureWindowsPath

import numpy as np

from unjello.core.errors import UnjelloError
from unjello.core.imu import make_imu_samples
from unjello.core.text_table import Column, read_full_table, read_table
from unjello.core.triggers import make_edges
from unjello.drivers.files.images import IMAGE_SUFFIXES
from unjello.drivers.files.time_units import US_PER_UNIT, infer_exposure_unit, infer_period_unit, parse_unit

_COUNTER_NAME = re.compile(r"index|idx|number|count|seq|(?<![a-z])(id|no|nr|n|#)(?![a-z])|^frames?$")
_TIME_NAME = re.compile(r"time|stamp|start|begin|(?<![a-z])(t|ts|pts)(?![a-z])")
_EXPOSURE_NAME, _END_NAME = re.compile(r"expos|shutter"), re.compile(r"end|stop")
_INSTANT_NAME = re.compile(r"start|begin|end|stop|stamp|mid")
_DEFAULT_PERIOD_US = 33_333


@dataclass(frozen=True)
class FrameTimes:
    starts_us: np.ndarray
    exposures_us: np.ndarray
    numbers: list[int] | None = None  # the frame counter, where the file has one
    file_stems: list[str] | None = None  # of each row's image in lower case, where the file names them


def read_frame_times(path: Path, expected_duration_us: float | None = None) -> FrameTimes:
    """Each column's unit is the one in its header, or else inferred, preferring `expected_duration_us` in total."""
    table = read_full_table(path)
    columns, file_stems = _sort_rows(table.columns, _find_file_stems(table.rows))
    increasing = [column for column in columns if _is_increasing(column) and not _is_duration(column)]
    counters = [column for column in increasing if _is_counter(column)]
    instants = [column for column in increasing if column not in counters]
    if not instants:
        raise UnjelloError(f"{path} has no column of increasing timestamps.")
    start = min(instants, key=lambda column: (bool(_END_NAME.search(column.name)), not _TIME_NAME.search(column.name)))
    starts_us = _convert_instants(start, expected_duration_us)
    period_us = float(np.median(np.diff(starts_us))) if len(starts_us) > 1 else _DEFAULT_PERIOD_US
    if len(starts_us) > 2 and period_us == 0:
        raise UnjelloError(f"The timestamps in {path} have lost their last digits. Save them in full.")

    exposures_us = np.zeros_like(starts_us)
    for column in columns:
        if _is_duration(column):
            exposures_us = _convert_exposures(column, period_us, path)
        elif column in instants and column is not start and (_END_NAME.search(column.name) or not column.name):
            durations_us = _convert_instants(column, expected_duration_us) - starts_us
            if durations_us.min() >= 0 and np.median(durations_us) <= 1.01 * period_us:
                exposures_us = durations_us
    starts_us -= exposures_us if _END_NAME.search(start.name) else exposures_us // 2 if "mid" in start.name else 0
    numbers = [int(value) for value in counters[0].values] if counters else None
    return FrameTimes(starts_us, exposures_us, numbers, file_stems)


def read_trigger_file(path: Path) -> np.ndarray:
    """Return an EDGE_DTYPE array from Metavision's text, whose columns are time, channel and level, or reversed."""
    columns = read_table(path)
    if len(columns) != 3:
        raise UnjelloError(f"{path} must have three columns: time, channel and level, or the reverse.")
    time, channel, level = columns if columns[0].values[-1] > columns[2].values[-1] else columns[::-1]
    t_us = _convert_to_us(time, parse_unit(time.name) or "us")
    return make_edges(t_us, [value > 0 for value in level.values], [int(value) % 256 for value in channel.values])


def read_imu_file(path: Path, default_unit: str) -> np.ndarray:
    """Return an IMU_DTYPE array from columns of time, acceleration in m/s^2 and angular velocity in rad/s.

    A header may give the columns in another order.
    """
    columns = read_table(path)
    if len(columns) != 7:
        raise UnjelloError(f"{path} must have seven columns (t, ax, ay, az, wx, wy, wz), not {len(columns)}.")
    if all(column.name for column in columns):
        columns = sorted(columns, key=_get_imu_column_order)
    axes = np.array([column.values for column in columns[1:]], float).T
    t_us = _convert_to_us(columns[0], parse_unit(columns[0].name) or default_unit)
    return make_imu_samples(t_us, axes[:, :3], axes[:, 3:])


def _get_imu_column_order(column: Column) -> tuple[bool, bool, str]:
    """Sort the time first, then the accelerometer's axes, then the gyroscope's."""
    axis = re.search(r"[xyz](?![a-z])", column.name)
    return axis is not None, bool(re.match(r"w|g|ang", column.name)), axis[0] if axis else ""


def _find_file_stems(rows: list[list[str]]) -> list[str] | None:
    names = [next((cell for cell in row if cell.lower().endswith(IMAGE_SUFFIXES)), "") for row in rows]
    # The last line may be incomplete. A Windows path accepts both kinds of slash.
    return [PureWindowsPath(name).stem.lower() for name in names] if all(names[:-1] or names) else None


def _sort_rows(columns: list[Column], file_stems: list[str] | None) -> tuple[list[Column], list[str] | None]:
    """Put rows that identify their frames into time order. Other rows pair by position, so they must stay in place.

    Rows also stay in place if the counter is in order, or if the clock restarts while the file names are in order.
    """
    counter = next(filter(_is_counter, columns), None)
    times = [column for column in columns if column is not counter and not _is_duration(column)]
    time = min(times, key=lambda column: not _TIME_NAME.search(column.name), default=None)
    keys: list = [*(counter.values if counter else (re.sub(r"\d+", _pad_number, s) for s in file_stems or []))]
    if time is None or not keys:
        return columns, file_stems
    orders = [range(len(keys)), sorted(range(len(keys)), key=keys.__getitem__)]
    order = min(orders, key=lambda order: _count_decreases([time.values[row] for row in order]))
    if counter is None and _count_decreases([time.values[row] for row in order]) > len(keys) // 10:
        order = sorted(order, key=time.values.__getitem__)
    sorted_columns = [Column(column.name, [column.values[row] for row in order]) for column in columns]
    return sorted_columns, file_stems and [file_stems[row] for row in order]


def _pad_number(match: re.Match[str]) -> str:
    return match[0].zfill(24)


def _count_decreases(values: list) -> int:
    return sum(after < before for before, after in pairwise(values))


def _is_increasing(column: Column) -> bool:
    """A clock may wrap or restart occasionally."""
    step_count, increase_count = len(column.values) - 1, _count_decreases(column.values[::-1])
    has_few_decreases = _count_decreases(column.values) <= step_count // 10
    is_named = bool(_TIME_NAME.search(column.name))
    return not step_count or (
        increase_count > 0 and has_few_decreases and (2 * increase_count > step_count or is_named)
    )


def _is_duration(column: Column) -> bool:
    return bool(_EXPOSURE_NAME.search(column.name)) and not _INSTANT_NAME.search(column.name)


def _is_counter(column: Column) -> bool:
    if _COUNTER_NAME.search(column.name) or _TIME_NAME.search(column.name):
        return not _TIME_NAME.search(column.name)
    steps = np.diff(np.sort(np.array(column.values, float)))
    return all(value == int(value) for value in column.values) and len(steps) > 0 and np.median(steps) == 1


def _convert_instants(column: Column, expected_duration_us: float | None) -> np.ndarray:
    steps = [float(after - before) for before, after in pairwise(column.values)]
    if steps and (period := float(np.median(steps))) > 0:
        unit = infer_period_unit(period, expected_duration_us and expected_duration_us / len(steps))
    else:
        unit = "us" if column.values[0] == int(column.values[0]) else "s"
    return _convert_to_us(column, parse_unit(column.name) or unit)


def _convert_exposures(column: Column, period_us: float, path: Path) -> np.ndarray:
    exposure = float(np.median(np.array(column.values, float)))
    unit = parse_unit(column.name) or infer_exposure_unit(exposure, period_us)
    if unit is None or min(column.values) < 0:
        raise UnjelloError(
            f"The column {column.name!r} of {path} ({min(column.values)} to {max(column.values)}) is no exposure of "
            f"frames that are {period_us:.0f} us apart."
        )
    return _convert_to_us(column, unit)


def _convert_to_us(column: Column, unit: str) -> np.ndarray:
    values = [round(value * US_PER_UNIT[unit]) for value in column.values]
    if max(map(abs, values)) >= 2**62:
        raise UnjelloError(f"{max(column.values, key=abs)} is too large to be a time in {unit}.")
    return np.array(values, np.int64)
