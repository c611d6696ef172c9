"""Events in the HDF5 layout of the DSEC dataset."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from unjello.core.events import Size
from unjello.core.files import OUTPUT_COMMENT

_CHUNK_LENGTH = 65_536
# DSEC stores t as uint32, which overflows after 71 minutes.
_DATASET_DTYPES = {"events/t": "<i8", "events/x": "<u2", "events/y": "<u2", "events/p": "u1", "ms_to_idx": "<u8"}


@contextmanager
def open_event_writer(path: Path, size: Size) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an EVENT_DTYPE array. Timestamps must not decrease.

    `events/t` is relative to `t_offset`, and `ms_to_idx[ms]` is the index of the first event with t >= 1000 * ms.
    """
    with h5py.File(path, "w") as file:
        file.attrs.update(width=size[0], height=size[1], comment=OUTPUT_COMMENT)
        offset_us = file.create_dataset("t_offset", data=np.int64(0))
        datasets = {
            name: file.create_dataset(
                name, (0,), dtype, maxshape=(None,), chunks=(_CHUNK_LENGTH,), compression="lzf", shuffle=True
            )
            for name, dtype in _DATASET_DTYPES.items()
        }

        def append_events(events: np.ndarray) -> None:
            if not len(events):
                return
            event_count = len(datasets["events/t"])
            if event_count == 0:
                offset_us[()] = events["t"][0]
            times_us = events["t"] - offset_us[()]
            milliseconds = np.arange(len(datasets["ms_to_idx"]), times_us[-1] // 1000 + 1)
            indices = event_count + np.searchsorted(times_us, 1000 * milliseconds)
            columns = times_us, events["x"], events["y"], events["on"], indices
            for dataset, values in zip(datasets.values(), columns, strict=True):
                dataset.resize((len(dataset) + len(values),))
                dataset[len(dataset) - len(values) :] = values

        yield append_events
