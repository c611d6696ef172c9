"""Reads an event topic of a bag, with timestamps on the ROS clock.

EVT3 and mono messages carry the sensor's own time, and `header.stamp` is when their first event reached the host.
Arrival times jitter, so the offset between the clocks is estimated from many messages, every few seconds of the bag,
and interpolated. The result follows clock drift and does not depend on where a read starts. Offsets are known only
modulo EVT3's 16.8 s period; each message's own `header.stamp` selects the period, so seeking needs no index.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import inf

from unjello.core.errors import UnjelloError
from unjello.drivers.ros.bag import Bag, BagMessage, Topic
from unjello.drivers.ros.event_decoder import EVT3_WRAP_US, SENSOR_TIME_ENCODINGS, EventDecoder, EventMessage
from unjello.drivers.ros.messages import DECODE_ERRORS

_ESTIMATE_INTERVAL_NS = 8_000_000_000
_MESSAGES_PER_ESTIMATE = 64
_MAX_DRIFT_PER_INTERVAL_US = 10_000
_PLAUSIBLE_LATENCY_US = -100_000, 500_000  # outside this range, the sensor's clock has restarted
_MIN_REESTIMATE_INTERVAL_NS = 250_000_000
_SEEK_MARGIN_US = 100_000  # EVT3 decoding resumes only at a time word, and `header.stamp` may be the last event's


class EventTopicReader:
    def __init__(self, bag: Bag, topic: Topic) -> None:
        self._bag, self._topic = bag, topic
        self._offsets_us: dict[int, int | None] = {}  # by the log time at which they were estimated
        self.gaps_us: set[tuple[int, int]] = set()  # where reads so far have found lost messages
        first = next(self._decode_messages(0), None)
        if first is None:
            raise UnjelloError(f"No message on {topic.name} in {bag.path.name} is a valid {topic.type_name}.")
        self.size = first[1].size
        self.has_trigger_edges = first[1].encoding in ("evt3", "trigger")
        self._has_sensor_time = first[1].encoding in SENSOR_TIME_ENCODINGS

    def read(self, start_us: float = -inf) -> Iterator[EventMessage]:
        start_ns = self._bag.find_log_time_ns(self._topic, start_us - _SEEK_MARGIN_US)
        decoder, last_event_us, is_after_loss = self._make_decoder(), None, False
        restart_ns = None  # the log time of the latest restart of the sensor's clock
        for message in self._bag.read_messages([self._topic], start_ns):
            try:
                decoded = decoder.decode(message.data)
                if self._has_sensor_time and decoded.start_us is not None:
                    difference_us = self._bag.get_timestamp_us(message) - decoded.start_us
                    offset_us = self._interpolate_offset_us(message.log_time_ns)
                    if not _is_plausible(difference_us, offset_us) and restart_ns is not None:
                        offset_us = self._estimate_offset_us(restart_ns)
                    if not _is_plausible(difference_us, offset_us):
                        if restart_ns is None or message.log_time_ns - restart_ns > _MIN_REESTIMATE_INTERVAL_NS:
                            restart_ns = message.log_time_ns
                        decoder.reset()
                        decoded, offset_us = decoder.decode(message.data), self._estimate_offset_us(restart_ns)
                        difference_us = self._bag.get_timestamp_us(message) - (decoded.start_us or 0)
                    shift_us = difference_us - (0 if offset_us is None else _wrap(difference_us - offset_us))
                    decoded.events["t"] += shift_us
                    decoded.edges["t"] += shift_us
            except (UnjelloError, *DECODE_ERRORS):  # the first message had a supported encoding
                decoded = None
            if decoded is None or decoded.size != self.size or decoder.is_damaged:
                self._bag.report_damage(f"Corrupt events on {self._topic.name} were skipped.")
            if decoded is None or decoded.size != self.size:
                decoder.reset()
                continue
            if decoded.lost_message_count:
                is_after_loss = True
                self._bag.add_note(f"Messages on {self._topic.name} were lost: their sequence numbers have gaps.")
            if len(decoded.events):
                if is_after_loss and last_event_us is not None:
                    self.gaps_us.add((last_event_us, int(decoded.events["t"][0])))
                last_event_us, is_after_loss = int(decoded.events["t"][-1]), False
            yield decoded

    def _make_decoder(self) -> EventDecoder:
        return EventDecoder(self._topic.type_name, self._bag.is_ros1)

    def _decode_messages(self, start_ns: int) -> Iterator[tuple[BagMessage, EventMessage]]:
        """Yield a few valid messages on their own clock. Raises UnjelloError if all have an unsupported encoding."""
        decoder, last_error = self._make_decoder(), None
        for message in islice(self._bag.read_messages([self._topic], start_ns), _MESSAGES_PER_ESTIMATE):
            try:
                with suppress(*DECODE_ERRORS):
                    yield message, decoder.decode(message.data)
            except UnjelloError as error:
                last_error = error
        if last_error is not None and start_ns == 0:
            raise UnjelloError(f"{self._topic.name} in {self._bag.path.name}: {last_error}")

    def _interpolate_offset_us(self, log_time_ns: int) -> int | None:
        elapsed_ns = (log_time_ns - self._bag.start_ns) % _ESTIMATE_INTERVAL_NS
        before_us = self._estimate_offset_us(log_time_ns - elapsed_ns)
        after_us = self._estimate_offset_us(log_time_ns - elapsed_ns + _ESTIMATE_INTERVAL_NS)
        if before_us is None or after_us is None or abs(_wrap(after_us - before_us)) > _MAX_DRIFT_PER_INTERVAL_US:
            return before_us
        return before_us + round(_wrap(after_us - before_us) * elapsed_ns / _ESTIMATE_INTERVAL_NS)

    def _estimate_offset_us(self, log_time_ns: int) -> int | None:
        """Return ROS time minus sensor time, from the earliest arrivals after `log_time_ns`."""
        if log_time_ns not in self._offsets_us:
            differences_us = [
                self._bag.get_timestamp_us(message) - decoded.start_us
                for message, decoded in self._decode_messages(max(log_time_ns, 1))
                if decoded.start_us is not None
            ]
            # The decoder skips the start of the first message, up to a time word.
            differences_us = differences_us[1:] or differences_us
            deviations_us = sorted(_wrap(each - differences_us[0]) for each in differences_us)
            deviations_us = [each for each in deviations_us if abs(each) < _PLAUSIBLE_LATENCY_US[1]]
            offset_us = differences_us[0] + deviations_us[len(deviations_us) // 10] if differences_us else None
            self._offsets_us[log_time_ns] = offset_us
        return self._offsets_us[log_time_ns]


def _wrap(difference_us: int) -> int:
    return (difference_us + EVT3_WRAP_US // 2) % EVT3_WRAP_US - EVT3_WRAP_US // 2


def _is_plausible(difference_us: int, offset_us: int | None) -> bool:
    low_us, high_us = _PLAUSIBLE_LATENCY_US
    return offset_us is not None and low_us <= _wrap(difference_us - offset_us) <= high_us
