"""The topics and messages of a ROS 1 or ROS 2 bag, across its split files and past corrupt data."""

import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator
from compression import zstd
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import apsw
import yaml
from rosbags.interfaces import Connection

from unjello.core.errors import UnjelloError
from unjello.drivers.ros import messages
from unjello.drivers.ros.bag_files import METADATA_NAME, find_bag_files, get_bag_root
from unjello.drivers.ros.recovery import RecoveredMcap, RecoveredRos1, RecoveredSqlite
from unjello.drivers.ros.storage import STORAGE_ERRORS, McapStorage, Ros1Storage, SqliteStorage, Storage

_STORAGE_CLASSES = {
    ".bag": (Ros1Storage, RecoveredRos1),
    ".active": (Ros1Storage, RecoveredRos1),
    ".mcap": (McapStorage, RecoveredMcap),
    ".db3": (SqliteStorage, RecoveredSqlite),
}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # a CDR message starts with a zero byte
_MIN_SKIP_NS, _SKIP_GROWTH = 1_000_000, 1.25
_SEEK_MARGIN_NS = 50_000_000


@dataclass(frozen=True)
class Topic:
    name: str
    type_name: str
    connection: Connection = field(compare=False, repr=False)  # the first, for its definition and QoS

    @property
    def namespace(self) -> str:
        return messages.get_topic_namespace(self.name)


class BagMessage(NamedTuple):
    topic: Topic
    log_time_ns: int  # when the recorder received it
    data: bytes


class Bag:
    def __init__(self, path: Path) -> None:
        self.path, self.files = get_bag_root(path), find_bag_files(path)
        self.is_ros1 = self.files[0].suffix.lower() in (".bag", ".active")
        self.is_damaged = False
        self.notes: list[str] = []
        self._stamped_topics: dict[Topic, bool] = {}
        self._storages = [storage for file in self.files if (storage := self._open_storage(file))]
        self._check_listed_files()
        connections = [each for storage in self._storages for each in storage.connections if each.msgcount]
        self.topics = list(dict.fromkeys(Topic(each.topic, each.msgtype, each) for each in connections))
        if not self.topics:
            raise UnjelloError(f"{self.path} is not a ROS bag, or has no readable messages. {' '.join(self.notes)}")
        self.start_ns = min(storage.start_ns for storage in self._storages)
        self.end_ns = max(storage.end_ns for storage in self._storages)

    def report_damage(self, note: str) -> None:
        self.is_damaged = True
        self.add_note(note)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def read_messages(self, topics: Collection[Topic], start_ns: int = 0) -> Iterator[BagMessage]:
        """Yield the messages of `topics` that were logged at or after `start_ns`."""
        requested = {(topic.name, topic.type_name): topic for topic in topics}
        for storage in self._storages:
            connections = [each for each in storage.connections if (each.topic, each.msgtype) in requested]
            position_ns, skip_ns = max(start_ns, storage.start_ns), _MIN_SKIP_NS
            while connections and position_ns < storage.end_ns:
                try:
                    for connection, position_ns, data in storage.read_records(connections, position_ns):  # noqa: B020
                        if not self.is_ros1 and data[:4] == _ZSTD_MAGIC:
                            data = zstd.decompress(data)
                        skip_ns = _MIN_SKIP_NS
                        yield BagMessage(requested[connection.topic, connection.msgtype], position_ns, data)
                    break
                except STORAGE_ERRORS:
                    self.report_damage(f"{self.path.name} has corrupt data, which was skipped.")
                    position_ns, skip_ns = position_ns + skip_ns, round(skip_ns * _SKIP_GROWTH)

    def deserialize(self, message: BagMessage) -> Any:
        return messages.deserialize(message.topic.type_name, message.data, self.is_ros1)

    def get_timestamp_us(self, message: BagMessage) -> int:
        """Return `header.stamp`, or the log time if the publisher leaves the header empty."""
        timestamp_ns = 0
        with suppress(*messages.DECODE_ERRORS):
            timestamp_ns = messages.read_header_timestamp_ns(message.data, self.is_ros1)
        is_unset = timestamp_ns == 0 and not self._has_timestamps(message.topic)
        return (message.log_time_ns if is_unset else timestamp_ns) // 1000

    def find_log_time_ns(self, topic: Topic, timestamp_us: float) -> int:
        """Return a log time from which `topic` starts at or shortly before `timestamp_us`.

        Bags are indexed by log time, which is unrelated to `header.stamp` in a converted or replayed bag.
        """
        low_ns, high_ns, probe_ns, margin_ns = self.start_ns, self.end_ns, self.start_ns, _SEEK_MARGIN_NS
        while timestamp_us > -inf and high_ns - low_ns > _SEEK_MARGIN_NS:
            message = next(self.read_messages([topic], probe_ns), None)
            estimate_ns = float(probe_ns)
            if message is not None:
                remaining_ns = (timestamp_us - self.get_timestamp_us(message)) * 1000
                estimate_ns = message.log_time_ns + remaining_ns
            if message is None or remaining_ns < 0:
                high_ns = probe_ns
            else:
                low_ns = message.log_time_ns
                if remaining_ns <= 2 * margin_ns:
                    break
            estimate_ns, margin_ns = min(estimate_ns, high_ns) - margin_ns, margin_ns * 2
            probe_ns = int(estimate_ns) if low_ns < estimate_ns < high_ns else (low_ns + high_ns) // 2
        return low_ns

    def _has_timestamps(self, topic: Topic) -> bool:
        if topic not in self._stamped_topics:
            first_messages = islice(self.read_messages([topic]), 3)
            self._stamped_topics[topic] = any(any(message.data[4:12]) for message in first_messages)
        return self._stamped_topics[topic]

    def _open_storage(self, path: Path) -> Storage | None:
        path.open("rb").close()  # a permission error is not damage
        readable_path = self._unpack(path)
        storage_class, recovery_class = _STORAGE_CLASSES[readable_path.suffix.lower()]
        try:
            return storage_class(readable_path)
        except STORAGE_ERRORS as error:
            self.report_damage(f"{path.name} is unfinished or corrupt ({str(error).rstrip('.')}).")
        with suppress(*STORAGE_ERRORS):
            return recovery_class(readable_path)
        return None

    def _unpack(self, path: Path) -> Path:
        """Return `path`, or a temporary copy if the file is compressed or has an unmerged SQLite write-ahead log."""
        log_path = path.with_name(f"{path.name}-wal")
        is_compressed = path.suffix.lower() == ".zstd"
        if not is_compressed and not (log_path.exists() and log_path.stat().st_size):
            return path
        directory = Path(tempfile.mkdtemp(prefix="unjello-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        if is_compressed:
            # If the archive is truncated, so is the copy, which is then reported as damaged.
            with (
                zstd.open(path) as archive,
                (directory / path.stem).open("wb") as file,
                suppress(EOFError, zstd.ZstdError),
            ):
                shutil.copyfileobj(archive, file)
            return directory / path.stem
        log_path.copy_into(directory)
        with closing(apsw.Connection(str(path.copy_into(directory)))) as database, suppress(apsw.Error):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return directory / path.name

    def _check_listed_files(self) -> None:
        if (self.path / METADATA_NAME).is_file():
            with suppress(yaml.YAMLError, LookupError, TypeError):  # everything else in it is in the storage files too
                metadata = yaml.safe_load((self.path / METADATA_NAME).read_bytes())
                for name in metadata["rosbag2_bagfile_information"]["relative_file_paths"]:
                    if not any(Path(name).name.startswith(file.name) for file in self.files):
                        self.report_damage(f"{Path(name).name} is missing from {self.path.name}.")
