"""Measures the latency that the ROS node adds to correction, at 640x360 in color, on the loopback interface.

python benchmarks/ros_latency.py

The demo scene is sent at 15 frames/s, first to `unjello.Corrector` in this process and then over DDS to `unjello ros`
in another. Latency runs from sending the frame that completes a result to holding that result as an array. The
difference of the medians is the node's cost: serialization, transport and decoding, in both directions.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
from bag_reading import encode_payload, make_packet

import unjello
from unjello.core.frames import Frame
from unjello.core.source import Source
from unjello.drivers.ros import messages
from unjello.drivers.ros.dds import Participant
from unjello.drivers.ros.images import decode_image, encode_image
from unjello.drivers.simulated_rig import SimulatedRig

FRAME_PERIOD_S, WARM_UP_COUNT, SAMPLE_COUNT = 1 / 15, 20, 100
_EVENT_LEAD_US = 45_000  # beyond a frame's timestamp: its readout, its exposure and a margin


def confine_to_loopback(set_variable: Callable[[str, str], None] = os.environ.__setitem__) -> None:
    """Make this process and its children use unicast on 127.0.0.1 only, in a domain that robots rarely use."""
    set_variable("ROS_LOCALHOST_ONLY", "1")
    set_variable("CYCLONEDDS_URI", "")
    set_variable("ROS_DOMAIN_ID", str(215 + os.getpid() % 17))


def read_in_arrival_order(source: Source) -> Iterator[tuple[list[np.ndarray], Frame]]:
    """Yield each frame with the packets that a camera would have delivered before it."""
    packets = source.read_events()
    for frame in source.read_frames():
        batch = []
        for packet in packets:
            batch.append(packet)
            if packet["t"][-1] > frame.stamp_us + _EVENT_LEAD_US:
                break
        yield batch, frame


class CameraPublisher:
    """Publishes as an event camera's and a frame camera's drivers do."""

    def __init__(self, participant: Participant, event_topic: str, image_topic: str, source: Source) -> None:
        self.events = participant.create_publisher(event_topic, messages.EVENT_PACKET, is_reliable=True, depth=1000)
        self.images = participant.create_publisher(image_topic, messages.IMAGE, is_reliable=True)
        self._size, self._sequence_numbers = source.event_size, count()

    def publish_events(self, packet: np.ndarray) -> None:
        relative_events, start_us = packet.copy(), int(packet["t"][0])
        relative_events["t"] -= start_us
        payload = encode_payload("mono", relative_events)
        self.events.publish(make_packet("mono", payload, self._size, next(self._sequence_numbers), start_us))

    def publish_frame(self, frame: Frame) -> None:
        self.images.publish(encode_image(messages.make_header(frame.stamp_us, "optical"), frame.image))


def measure_latencies_ms(
    source: Source,
    send_events: Callable[[np.ndarray], None],
    send_frame: Callable[[Frame], None],
    receive_timestamp_us: Callable[[float], int | None],
) -> np.ndarray:
    latencies_ms, previous_us = list[float](), 0
    for packets, frame in read_in_arrival_order(source):
        period_end_s = time.perf_counter() + FRAME_PERIOD_S
        for packet in packets:
            send_events(packet)
        time.sleep(0.008)  # events stream in ahead of a frame, so their transfer is not part of its latency
        start_s = time.perf_counter()
        send_frame(frame)
        while (timestamp_us := receive_timestamp_us(max(period_end_s - time.perf_counter(), 0.1))) is not None:
            if timestamp_us >= previous_us:
                latencies_ms.append((time.perf_counter() - start_s) * 1e3)
                break
        if len(latencies_ms) == WARM_UP_COUNT + SAMPLE_COUNT:
            break
        previous_us = frame.stamp_us
        time.sleep(max(period_end_s - time.perf_counter(), 0))
    return np.array(latencies_ms[WARM_UP_COUNT:])


def measure_in_process(source: Source, readout_ms: float) -> np.ndarray:
    with unjello.Corrector(source.event_size, readout_ms=readout_ms) as corrector:

        def receive_timestamp_us(timeout_s: float) -> int | None:
            return (frame := corrector.get_frame(timeout_s)) and frame.stamp_us

        return measure_latencies_ms(
            source, corrector.push_events, lambda f: corrector.push_frame(f.image, f.stamp_us), receive_timestamp_us
        )


def measure_through_node(source: Source, readout_ms: float) -> np.ndarray:
    arguments = "ros", "--event-topic", "/events", "--image-topic", "/image", "--readout-ms", str(readout_ms)
    with (
        Participant("/benchmark") as participant,
        subprocess.Popen([sys.executable, "-m", "unjello", *arguments]) as node,
    ):
        publisher = CameraPublisher(participant, "/events", "/image", source)
        subscription = participant.create_subscription("/unjello/image", messages.IMAGE)

        def receive_timestamp_us(timeout_s: float) -> int | None:
            if node.poll() is not None:
                raise RuntimeError(f"The node exited with status {node.returncode}.")
            for data in subscription.take(timeout_s)[-1:]:
                decode_image(messages.deserialize(messages.IMAGE, data))
                return messages.read_header_timestamp_ns(data) // 1000
            return None

        try:
            return measure_latencies_ms(source, publisher.publish_events, publisher.publish_frame, receive_timestamp_us)
        finally:
            node.terminate()


if __name__ == "__main__":
    confine_to_loopback()
    demo = SimulatedRig()
    medians_ms = []
    for name, measure in (("Corrector", measure_in_process), ("unjello ros", measure_through_node)):
        median_ms, high_ms = np.percentile(measure(demo, demo.rig.shutter.readout_us / 1e3), [50, 95])
        medians_ms.append(median_ms)
        print(f"{name}: median {median_ms:.1f} ms, 95th percentile {high_ms:.1f} ms")
    print(f"added by the node: {medians_ms[1] - medians_ms[0]:.1f} ms")
