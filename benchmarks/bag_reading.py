"""Measures how many events a second one core reads from a bag, for each storage format and event encoding.

python benchmarks/bag_reading.py

The events are uniformly random, 50 million a second on a 1280x720 sensor, in one message a millisecond. That is the
worst case for EVT3 and libcaer_cmp, since no two events share a vector word. The bag is in the page cache.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from rosbags import rosbag1, rosbag2

from unjello.core.events import Size, make_events
from unjello.drivers.ros import messages
from unjello.drivers.ros.bag_source import BagSource

SIZE = 1280, 720
EVENTS_PER_MESSAGE, MESSAGE_COUNT = 50_000, 200
START_US = 1_700_000_000_000_000


def encode_payload(encoding: str, events: np.ndarray) -> np.ndarray:
    """Return the words of an EventPacket. Timestamps count from `time_base`, or for EVT3 from the sensor's start."""
    t, x, y, on = (events[name].astype(np.int64) for name in ("t", "x", "y", "on"))
    if encoding == "mono":
        return on << 63 | y << 48 | x << 32 | t * 1000
    if encoding == "libcaer":
        return t << 32 | x << 17 | y << 2 | on << 1 | 1
    if encoding == "evt3":
        words = np.stack([0x8000 | t >> 12 & 0xFFF, 0x6000 | t & 0xFFF, y, 0x2000 | on << 11 | x], 1)
    else:
        words = np.stack([t >> 12, 0x1000 | t & 0xFFF, 0x2000 | x, 0x3000 | on << 11 | y], 1)
    is_needed = np.diff(words, axis=0, prepend=-1) != 0
    is_needed[:, 3] = True
    return words[is_needed].astype("<u2")


def make_packet(encoding: str, payload: np.ndarray, size: Size, seq: int, time_us: int) -> object:
    fields = {"seq": seq, "time_base": time_us * 1000, "encoding": encoding, "is_bigendian": False}
    fields |= {"header": messages.make_header(time_us, ""), "width": size[0], "height": size[1]}
    return messages.make_message(messages.EVENT_PACKET, events=payload.view(np.uint8), **fields)


def write_event_bag(path: Path, encoding: str) -> None:
    rng, store = np.random.default_rng(0), messages.get_types()
    columns = (rng.integers(limit, size=EVENTS_PER_MESSAGE) for limit in (*SIZE, 2))
    events = make_events(np.arange(EVENTS_PER_MESSAGE) * 1000 // EVENTS_PER_MESSAGE, *columns)
    payload, is_ros1 = encode_payload(encoding, events), path.suffix == ".bag"
    plugin = rosbag2.StoragePlugin.MCAP if path.name == "mcap" else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer:
        connection = writer.add_connection("/events", messages.EVENT_PACKET, typestore=store)
        for seq in range(MESSAGE_COUNT):
            time_us = START_US + 1000 * seq
            data = messages.serialize(make_packet(encoding, payload, SIZE, seq, time_us))
            writer.write(connection, time_us * 1000, store.cdr_to_ros1(data, connection.msgtype) if is_ros1 else data)
            if encoding == "evt3":
                events["t"] += 1000
                payload = encode_payload(encoding, events)


def measure_event_rate(path: Path) -> float:
    """Return events per second of CPU time, the best of three passes."""
    source, rates = BagSource(path), []
    for _ in range(3):
        start_s = time.process_time()
        event_count = sum(map(len, source.read_events()))
        rates.append(event_count / (time.process_time() - start_s))
        assert event_count == EVENTS_PER_MESSAGE * MESSAGE_COUNT
    return max(rates)


if __name__ == "__main__":
    print("million events/s     MCAP   SQLite    ROS 1")
    for encoding in ("evt3", "libcaer", "libcaer_cmp", "mono"):
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, name) for name in ("mcap", "sqlite", "ros1.bag")]
            for path in paths:
                write_event_bag(path, encoding)
            print(f"{encoding:16}", *(f"{measure_event_rate(path) / 1e6:8.0f}" for path in paths))
