"""Writes ROS bags as the camera drivers publish them. The encoders are independent of the product's decoders."""

import numpy as np
from rosbags import rosbag1, rosbag2

from unjello.drivers.ros import messages
from unjello.drivers.ros.images import encode_image

EPOCH_US = 1_700_000_000_000_000


def encode_evt3(events, edges=()):
    entries = [(t, [y, 0x2000 | on << 11 | x]) for t, x, y, on in events.tolist()]
    entries += [(t, [0xA000 | level]) for t, level in edges]
    words = [[0x8000 | t >> 12 & 0xFFF, 0x6000 | t & 0xFFF, *rest] for t, rest in sorted(entries, key=lambda e: e[0])]
    return np.array([word for group in words for word in group], "<u2")


def encode_compressed_libcaer(events, base_us):
    words = []
    for index, (t, x, y, on) in enumerate(events.tolist()):
        words += [t - base_us >> 12, 0x1000 | t - base_us & 0xFFF, 0x2000 | x]
        if index % 2:
            words += [0x3000 | on << 11 | y]
        elif y < 8:
            words += [0x4000 | on << 11, 0x5000 | 1 << y]
        else:  # an empty vector advances the base row by 8
            words += [0x4000 | on << 11 | y // 8 * 8 - 8, 0x5000, 0x5000 | 1 << y % 8]
    return np.array(words, "<u2")


def make_event_message(encoding, events, size, seq=0, sensor_offset_us=0, latency_us=0, edges=()):
    """`events` and `edges` are on the ROS clock. The sensor's clock reads ROS time minus `sensor_offset_us`."""
    first_us = int(events["t"][0])
    fields = {"header": messages.make_header(first_us + latency_us, "events"), "width": size[0], "height": size[1]}
    if encoding in messages.EVENT_ARRAY_TYPES:
        event_type = encoding.removesuffix("Array")
        items = [
            messages.make_message(event_type, x=x, y=y, ts=messages.make_header(t, "").stamp, polarity=bool(on))
            for t, x, y, on in events.tolist()
        ]
        return messages.make_message(encoding, events=items, **fields)
    t, x, y, on = (events[name].astype(np.int64) for name in ("t", "x", "y", "on"))
    base_us = first_us
    if encoding == "evt3":
        sensor_events = events.copy()
        sensor_events["t"] -= sensor_offset_us
        base_us, words = 0, encode_evt3(sensor_events, [(t_us - sensor_offset_us, level) for t_us, level in edges])
    elif encoding == "libcaer":
        base_us = first_us - (1 << 31) + 100  # the 31-bit timestamps wrap inside each message
        words = (t - base_us) % (1 << 31) << 32 | x << 17 | y << 2 | on << 1 | 1
    elif encoding == "libcaer_cmp":
        words = encode_compressed_libcaer(events, base_us)
    else:
        base_us, words = first_us - sensor_offset_us, on << 63 | y << 48 | x << 32 | (t - first_us) * 1000
    fields |= {"seq": seq, "time_base": base_us * 1000, "encoding": encoding, "is_bigendian": False}
    return messages.make_message(messages.EVENT_PACKET, events=words.view(np.uint8), **fields)


def make_image_message(timestamp_us, image, **fields):
    message = encode_image(messages.make_header(timestamp_us, "optical"), image)
    vars(message).update(fields)
    return message


def get_timestamp_us(message):
    return message.header.stamp.sec * 1_000_000 + message.header.stamp.nanosec // 1000


def write_bag(path, entries, log_delay_us=2000, compression=None):
    """Write (topic, message) pairs. The suffix selects the format; a ROS 2 bag becomes the directory `path`."""
    store, is_ros1 = messages.get_types(), path.suffix == ".bag"
    if is_ros1:
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 5000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if path.suffix == ".mcap" else rosbag2.StoragePlugin.SQLITE3
        path = path.with_suffix("")
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, message in sorted(entries, key=lambda entry: get_timestamp_us(entry[1])):
            type_name, data = message.__msgtype__, messages.serialize(message)
            if topic not in connections and is_ros1:
                definition, digest = store.generate_msgdef(type_name)
                definition = definition.replace("time stamp", "uint32 seq\ntime stamp").replace("[9] k", "[9] K")
                connections[topic] = writer.add_connection(topic, type_name, msgdef=definition, md5sum=digest)
            elif topic not in connections:
                connections[topic] = writer.add_connection(topic, type_name, typestore=store)
            log_time_ns = (get_timestamp_us(message) + log_delay_us) * 1000
            writer.write(connections[topic], log_time_ns, store.cdr_to_ros1(data, type_name) if is_ros1 else data)
            if path.suffix == "" and hasattr(writer.storage, "chunk") and writer.storage.chunk.bio.tell() > 5000:
                writer.storage.close_chunk()
    return path


def list_source_entries(source, encoding="libcaer"):
    """Return a source's events and frames as bag entries, shifted to EPOCH_US."""
    entries = [("/cam/image_raw", make_image_message(f.stamp_us + EPOCH_US, f.image)) for f in source.read_frames()]
    for seq, packet in enumerate(source.read_events()):
        shifted = packet.copy()
        shifted["t"] += EPOCH_US
        entries.append(("/dvs/events", make_event_message(encoding, shifted, source.event_size, seq, EPOCH_US - 10**6)))
    return entries
