"""DDS between real processes. Every participant is confined to unicast on 127.0.0.1."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from bags import get_timestamp_us, list_source_entries, make_event_message, write_bag
from doc_examples import ROOT, read_code_blocks
from helpers import compute_mean_psnr, make_random_events, wait_until
from ros_latency import CameraPublisher, confine_to_loopback, read_in_arrival_order

import unjello
from unjello.core.camera_geometry import CameraIntrinsics
from unjello.drivers.cameras.live_buffer import LiveBuffer
from unjello.drivers.ros import messages
from unjello.drivers.ros.camera import TopicCamera
from unjello.drivers.ros.dds import Participant, Publication
from unjello.drivers.ros.discovery_config import DiscoveryConfig
from unjello.drivers.ros.images import decode_image
from unjello.drivers.ros.subscribers import EventSubscriber
from unjello.drivers.simulated_rig import SimulatedRig
from unjello.pipeline.correction import OutputSchedule
from unjello.pipeline.ros_node import CorrectionNode, NodeOptions

BAG_COMMANDS, NODE_COMMAND = read_code_blocks("ros.md", "sh")
EVENT_TOPIC, IMAGE_TOPIC = "/event_camera/events", "/camera/image_raw"
OUTPUT_TYPES = {
    "/unjello/image": messages.IMAGE,
    "/unjello/mask": messages.IMAGE,
    "/unjello/camera_info": messages.CAMERA_INFO,
    "/diagnostics": messages.DIAGNOSTIC_ARRAY,
}


def parse_config(**environment):
    root = ElementTree.fromstring(DiscoveryConfig.from_environment(environment).to_cyclone_config().rpartition(",")[0])
    addresses = ([element.get("address") for element in root.iter(tag)] for tag in ("NetworkInterface", "Peer"))
    return root.findtext(".//AllowMulticast"), *addresses


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    confine_to_loopback(monkeypatch.setenv)
    assert parse_config(**os.environ) == ("false", ["127.0.0.1"], ["127.0.0.1"])


@pytest.fixture
def participant():
    with Participant("/test") as participant:
        yield participant


@pytest.fixture
def demo(demo_loop):
    return SimulatedRig()


@contextmanager
def run_node(tmp_path, *arguments):
    environment = os.environ | {"XDG_DATA_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "unjello", *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as node:
        try:
            yield node
        finally:
            node.kill()


@contextmanager
def publish_in_background(publish, items):
    """Call `publish` on each item, 30 times a second."""
    stopping = threading.Event()

    def publish_items():
        for item in items:
            if stopping.wait(1 / 30):
                return
            publish(*item)

    thread = threading.Thread(target=publish_items)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def replay_cameras(participant, source, after_frame=lambda: None):
    publisher = CameraPublisher(participant, EVENT_TOPIC, IMAGE_TOPIC, source)

    def publish(packets, frame):
        publisher.publish_events(np.concatenate(packets))
        publisher.publish_frame(frame)
        after_frame()

    return publish_in_background(publish, read_in_arrival_order(source))


def receive_until(participant, condition, types=OUTPUT_TYPES):
    subscriptions = {name: participant.create_subscription(name, kind) for name, kind in types.items()}
    received = {name: [] for name in types}

    def receive():
        for name, subscription in subscriptions.items():
            received[name] += [messages.deserialize(subscription.type_name, data) for data in subscription.take(0)]
        return all(received.values()) and condition(received)

    wait_until(receive)
    return received


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ("false", ["127.0.0.1"], ["127.0.0.1"])),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF", "ROS_STATIC_PEERS": "robot"}, ("false", ["127.0.0.1"], [])),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET", "ROS_STATIC_PEERS": 'a; "b'}, (None, [], ["a", '"b'])),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT", "ROS_STATIC_PEERS": "robot"}, (None, [], [])),
        ({"ROS_STATIC_PEERS": "robot"}, ("false", [], ["127.0.0.1", "robot"])),
        ({"ROS_LOCALHOST_ONLY": "0"}, (None, [], [])),
        (
            {"ROS_LOCALHOST_ONLY": "1", "ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"},
            ("false", ["127.0.0.1"], ["127.0.0.1"]),
        ),
    ],
)
def test_discovery_range_sets_multicast_interfaces_and_peers(environment, expected):
    """Only the configuration text is checked; no participant is created."""
    assert parse_config(**environment) == expected


@pytest.mark.parametrize(("name", "value"), [("ROS_DOMAIN_ID", "233"), ("ROS_AUTOMATIC_DISCOVERY_RANGE", "WORLD")])
def test_invalid_discovery_variable_is_rejected_by_name(name, value):
    with pytest.raises(unjello.UnjelloError, match=f"{name}.*{value}"):
        DiscoveryConfig.from_environment({name: value})


def test_image_type_hash_equals_that_of_ros():
    expected = "RIHS01_d31d41a9a4c4bc8eae9be757b0beed306564f7526c88ea6a4588fb9582527d47"
    assert messages.get_types().hash_rihs01(messages.IMAGE) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "--event-topic and --event-camera"),
        ("--event-topic /e", "needs --image-topic"),
        ("--event-topic /e --image-topic /a-b", "not a ROS 2 name"),
        ("--event-topic /e --image-topic /unjello/image", "--namespace /unjello contains"),
        ("--event-camera dv --two-clocks", "--two-clocks applies only"),
    ],
)
def test_ros_command_rejects_inconsistent_arguments(run_cli, arguments, expected):
    assert expected in run_cli("ros", *arguments.split())


def test_manual_bag_commands_correct_a_bag(recording, ground_truths, run_cli, tmp_path, monkeypatch):
    write_bag(tmp_path / "run.mcap", list_source_entries(unjello.open_recording(recording)))
    monkeypatch.chdir(tmp_path)
    before, _, after = (run_cli(*shlex.split(line)[1:]) for line in BAG_COMMANDS.splitlines())
    assert (before["frames"], before["events"]) == (after["frames"], after["events"]) and before["frames"] == 5
    inputs, outputs = (
        [frame.image for frame in unjello.open_recording("corrected.mcap", camera=topic).read_frames()]
        for topic in ("/cam/image_raw", "/unjello/image")
    )
    assert compute_mean_psnr(outputs, ground_truths) > compute_mean_psnr(inputs, ground_truths) + 8


def test_manual_node_command_publishes_corrected_images_geometry_and_diagnostics(participant, demo, tmp_path):
    intrinsics = CameraIntrinsics(demo.event_size, (300.0, 300.0), (160.0, 96.0))
    info = messages.encode_camera_info(messages.make_header(1, "optical"), demo.event_size, intrinsics)
    info_publisher = participant.create_publisher("/camera/camera_info", messages.CAMERA_INFO)

    def has_reported_frames(received):
        values = {each.key: each.value for each in received["/diagnostics"][-1].status[0].values}
        return len(received["/unjello/image"]) > 8 and int(values["frames_published"]) > 0

    with (
        run_node(tmp_path, *shlex.split(NODE_COMMAND)[1:]) as node,
        replay_cameras(participant, demo, lambda: info_publisher.publish(info)),
    ):
        received = receive_until(participant, has_reported_frames)
        assert Publication("/unjello/image", messages.IMAGE, False) in participant.list_publications()
        node.send_signal(signal.SIGTERM)
        report = json.loads(node.communicate(timeout=60)[0])
    assert node.returncode == 0 and report["frames_published"] > 8
    offline = {frame.stamp_us % 10**6: frame for frame in islice(unjello.correct(demo), 2, 32)}
    gains_db = []
    for message in received["/unjello/image"]:
        expected = offline[(get_timestamp_us(message) + 250) % 10**6]  # an Image has no exposure, which is 500 us here
        images = decode_image(message), expected.source_frame.image
        gains_db.append(cv2.PSNR(images[0], expected.image) - cv2.PSNR(images[1], expected.image))
    assert np.median(gains_db) > 5 and message.header.frame_id == "optical"
    assert messages.decode_camera_info(received["/unjello/camera_info"][-1], demo.event_size) == intrinsics
    assert max(decode_image(mask).mean() for mask in received["/unjello/mask"]) > 128


def test_node_with_cameras_publishes_pinhole_images_and_imu_on_system_clock(participant, demo, backend):
    intrinsics = CameraIntrinsics(demo.event_size, (300.0, 300.0), (160.0, 96.0), "radtan", (0.4, 0.0, 0.0, 0.0))
    cameras, start_us = LiveBuffer("cameras", demo.event_size, keeps_timestamps=False), time.time_ns() // 1000
    node = CorrectionNode(participant, NodeOptions("/unjello", "head", is_reliable=True, undistort=True), print)

    def push(packets, frame):
        cameras.push_events(np.concatenate(packets, dtype=packets[0].dtype))
        cameras.push_imu(unjello.make_imu_samples([frame.stamp_us + 14_250], [0, 0, 9.8], [0, 0, 0]))
        cameras.push_frame(frame)

    with ThreadPoolExecutor(1) as pool, cameras, publish_in_background(push, read_in_arrival_order(demo)):
        rig = replace(demo.rig, frame_intrinsics=intrinsics)
        pool.submit(node.run, cameras, rig, None, backend, OutputSchedule())
        types = OUTPUT_TYPES | {"/unjello/imu": messages.IMU}
        received = receive_until(participant, lambda received: len(received["/unjello/image"]) > 9, types)
    image_times_us, imu_times_us = (
        np.array([*map(get_timestamp_us, received[f"/unjello/{n}"])]) for n in ("image", "imu")
    )
    assert start_us - 100_000 < image_times_us[0] < image_times_us[-1] < time.time_ns() // 1000
    assert np.abs(image_times_us[:, None] - imu_times_us).min() < 500 and np.diff(imu_times_us).min() > 0
    info = received["/unjello/camera_info"][-1]
    assert (info.header.frame_id, messages.decode_camera_info(info, demo.event_size)) == (
        "head",
        intrinsics.get_pinhole(),
    )
    for name in ("image", "mask"):  # the corners of a pinhole image lie outside a pincushion image
        assert not decode_image(received[f"/unjello/{name}"][-1])[0, 0].any()


def test_ros_command_opens_cameras_and_needs_intrinsics_to_undistort(run_cli, demo, demo_loop, tmp_path):
    unjello.save_rig(demo.rig, tmp_path / "rig.toml")
    cameras = [word for kind in ("event", "frame") for word in (f"--{kind}-camera", f"simulated-{kind}s:{demo_loop}")]
    assert "intrinsics" in run_cli("ros", *cameras, "--rig", tmp_path / "rig.toml", "--undistort")


@pytest.mark.parametrize("encoding", ["evt3", "dvs_msgs/msg/EventArray"])
def test_event_subscriber_yields_ordered_events_on_ros_clock(participant, encoding):
    events = make_random_events(np.random.default_rng(0), 200, (64, 48), 10**15, 10**15 + 40_000)
    latencies_us = [9000] + [0] * 9
    packets = [
        make_event_message(encoding, packet, (64, 48), seq, 10**15 - 5000, latencies_us[seq])
        for seq, packet in enumerate(np.split(events, 10))
    ]
    publisher = participant.create_publisher("/events", packets[0].__msgtype__)
    subscriber = EventSubscriber(participant, Publication("/events", packets[0].__msgtype__, False))
    for packet in packets:
        publisher.publish(packet)
    actual = np.concatenate([message.events for message in subscriber.read(10)])
    assert (np.diff(actual["t"]) >= 0).all() and actual[100:].tolist() == events[100:].tolist()


def test_topics_are_cameras_and_are_listed_only_on_request(participant, demo):
    with replay_cameras(participant, demo):
        assert TopicCamera.discover_cameras(network=False) == []
        cameras = {(each.spec, each.streams) for each in TopicCamera.discover_cameras(network=True)}
        assert {(f"ros:{EVENT_TOPIC}", "events"), (f"ros:{IMAGE_TOPIC}", "frames")} <= cameras
        frames = unjello.stream(f"ros:{EVENT_TOPIC}", f"ros:{IMAGE_TOPIC}", rig=demo.rig)
        frame = next(frame for frame in islice(frames, 300) if len(frame.get_registered_events()))
        frames.close()
    assert any(np.array_equal(frame.source_frame.image, image) for image in demo.loop.images)


@pytest.mark.skipif("UNJELLO_RCLPY_PYTHON" not in os.environ, reason="UNJELLO_RCLPY_PYTHON names no Python with rclpy")
def test_node_interoperates_with_rclpy(participant, demo, tmp_path):
    environment = os.environ | {
        "ROS_LOCALHOST_ONLY": "0",
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT",  # leaves the profile, which is loopback only, unchanged
        "RMW_IMPLEMENTATION": "rmw_fastrtps_cpp",
        "FASTDDS_DEFAULT_PROFILES_FILE": str(ROOT / "tests/ros_peer/fastdds_loopback.xml"),
        "ROS_HOME": str(tmp_path),
    }
    publisher = participant.create_publisher(EVENT_TOPIC, messages.EVENT_PACKET)

    def publish_noise():
        now_us = time.time_ns() // 1000
        events = make_random_events(np.random.default_rng(0), 10, demo.event_size, now_us - 30_000, now_us)
        publisher.publish(make_event_message("libcaer_cmp", events, demo.event_size))

    with run_node(tmp_path, *shlex.split(NODE_COMMAND)[1:]), publish_in_background(publish_noise, iter(tuple, None)):
        command = [os.environ["UNJELLO_RCLPY_PYTHON"], ROOT / "tests/ros_peer/rclpy_peer.py"]
        report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert report == {
        "image": ["bgr8", "peer_optical", pytest.approx([40, 120, 200], abs=3)],
        "focal_length_px": 300,
        "status": "unjello: correction",
        "topics": sorted(OUTPUT_TYPES),
        "image_hash_count": 1,
    }
