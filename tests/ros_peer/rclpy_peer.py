"""Runs under a Python with rclpy. Publishes images, and prints what it learns of the Unjello node as JSON."""

import json
import time

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, Image

rclpy.init()
node, received = rclpy.create_node("peer"), {}
for topic, message_type, qos in (
    ("/unjello/image", Image, qos_profile_sensor_data),
    ("/unjello/mask", Image, qos_profile_sensor_data),
    ("/unjello/camera_info", CameraInfo, qos_profile_sensor_data),
    ("/diagnostics", DiagnosticArray, 10),
):
    node.create_subscription(message_type, topic, lambda message, topic=topic: received.update({topic: message}), qos)
image_publisher = node.create_publisher(Image, "/camera/image_raw", 10)
info_publisher = node.create_publisher(CameraInfo, "/camera/camera_info", 10)
image = Image(width=320, height=192, step=960, encoding="rgb8", data=bytes([200, 120, 40]) * (320 * 192))
info = CameraInfo(width=320, height=192, k=[300.0, 0.0, 160.0, 0.0, 300.0, 96.0, 0.0, 0.0, 1.0])
deadline_s = time.monotonic() + 90
while time.monotonic() < deadline_s and not (len(received) == 4 and "unjello" in node.get_node_names()):
    image.header.stamp, image.header.frame_id = node.get_clock().now().to_msg(), "peer_optical"
    info_publisher.publish(info)
    image_publisher.publish(image)
    for _ in range(5):
        rclpy.spin_once(node, timeout_sec=0)
    time.sleep(1 / 30)
output = received["/unjello/image"]
hashes = {str(node.get_publishers_info_by_topic(t)[0].topic_type_hash) for t in ("/unjello/image", "/camera/image_raw")}
report = {
    "image": [output.encoding, output.header.frame_id, list(output.data[92_640:92_643])],
    "focal_length_px": received["/unjello/camera_info"].k[0],
    "status": received["/diagnostics"].status[0].name,
    "topics": sorted(name for name, _ in node.get_publisher_names_and_types_by_node("unjello", "/")),
    "image_hash_count": len(hashes),
}
print(json.dumps(report))
