"""Writes `.aedat4` with iniVation's own library, so that their tools open it."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path

import dv_processing as dv
import numpy as np

from unjello.core.events import Size
from unjello.core.frames import Frame
from unjello.core.imu import IMU_DTYPE, STANDARD_GRAVITY_M_S2


def write_aedat4(
    path: Path, frame_size: Size, event_size: Size, items: Iterable[Frame | np.ndarray], has_imu: bool = False
) -> None:
    """`items` are frames, EVENT_DTYPE arrays and, with `has_imu`, IMU_DTYPE arrays; each kind is in time order."""
    config = dv.io.MonoCameraWriter.Config("unjello")
    config.addEventStream(event_size)
    config.addFrameStream(frame_size)
    if has_imu:
        config.addImuStream()
    writer = dv.io.MonoCameraWriter(str(path), config)
    try:
        for item in items:
            if isinstance(item, Frame):
                writer.writeFrame(dv.Frame(item.stamp_us, item.exposure_us, 0, 0, item.image, dv.FrameSource.SENSOR))
            elif item.dtype == IMU_DTYPE:
                for t_us, acceleration, angular_velocity in item:
                    axes = *acceleration / STANDARD_GRAVITY_M_S2, *np.degrees(angular_velocity)
                    writer.writeImu(dv.IMU(t_us, 0, *axes, 0, 0, 0))  # no temperature or magnetometer
            else:
                store = dv.EventStore()  # it accepts no arrays
                columns = *(item[name].tolist() for name in "txy"), (item["on"] > 0).tolist()
                deque(map(store.push_back, *columns, strict=True), 0)
                writer.writeEvents(store)
    finally:
        del writer  # it has no close(); the destructor writes the index
