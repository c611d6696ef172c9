"""The `ros` command."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress
from math import inf

from unjello.app.cli import options
from unjello.app.cli.console import Report, print_notes
from unjello.core.errors import UnjelloError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--event-topic", metavar="TOPIC", help="an EventPacket or EventArray topic")
    parser.add_argument("--image-topic", metavar="TOPIC", help="an Image or CompressedImage topic")
    parser.add_argument(
        "--two-clocks", action="store_true", help="the two topics' header timestamps are on unrelated clocks"
    )
    options.add_camera_options(parser)
    options.add_rig_options(parser)
    parser.add_argument("--namespace", default="/unjello", help="of the node's topics (default /unjello)")
    parser.add_argument("--frame-id", metavar="NAME", help="header.frame_id (default: the input's, or camera)")
    parser.add_argument("--undistort", action="store_true", help="publish pinhole images; needs intrinsics")
    parser.add_argument("--reliable", action="store_true", help="use reliable QoS instead of best effort")
    options.add_target_option(parser)
    options.add_next_frame_option(parser)
    options.add_model_option(parser)
    options.add_device_option(parser)
    parser.add_argument(
        "--seconds", type=options.parse_non_negative_float, metavar="N", help="of correction (default: until Ctrl+C)"
    )
    options.add_json_option(parser)


def run_command(args: Namespace) -> Report:
    _check_inputs(args)
    from unjello.drivers.cameras.live_buffer import LiveBuffer
    from unjello.drivers.ros.dds import Participant, resolve_topic_name
    from unjello.model.backends.loading import load_backend
    from unjello.pipeline.correction import OutputSchedule
    from unjello.pipeline.ros_node import CorrectionNode, NodeOptions
    from unjello.pipeline.ros_topics import TopicSource

    namespace = resolve_topic_name(args.namespace)
    event_topic, image_topic = (name and resolve_topic_name(name) for name in (args.event_topic, args.image_topic))
    if image_topic and image_topic.rpartition("/")[0] == namespace:
        raise UnjelloError(f"`namespace={namespace}` contains the input {image_topic}, whose topics it would publish.")
    if args.rig and not args.rig.is_file():
        raise UnjelloError(f"{args.rig} does not exist.")
    schedule, backend = (
        OutputSchedule(args.at, use_next_frame=args.use_next_frame),
        load_backend(args.model, args.device),
    )
    duration_s = inf if args.seconds is None else args.seconds
    node_options = NodeOptions(namespace, args.frame_id, args.reliable, args.undistort, duration_s)
    with ExitStack() as stack:
        participant = stack.enter_context(Participant(namespace))
        node = CorrectionNode(participant, node_options, lambda note: print_notes([note]))
        with suppress(KeyboardInterrupt):  # the normal way to stop a node
            source: LiveBuffer
            if event_topic and image_topic:
                source = TopicSource(
                    participant, event_topic, image_topic, args.reliable, args.two_clocks, node.report_progress
                )
            else:
                args.event_camera = args.event_camera or f"ros:{event_topic}"
                args.frame_camera = args.frame_camera or (image_topic and f"ros:{image_topic}")
                source = options.open_live_rig(args)
            node.run(stack.enter_context(source), args.rig, args.readout_ms, backend, schedule)
    return node.get_values()


def _check_inputs(args: Namespace) -> None:
    if bool(args.event_topic) == bool(args.event_camera):
        raise UnjelloError("Give exactly one of `event_topic` and `event_camera`.")
    if args.image_topic and args.frame_camera:
        raise UnjelloError("`image_topic` and `frame_camera` are mutually exclusive.")
    if args.event_topic and not (args.image_topic or args.frame_camera):
        raise UnjelloError("`event_topic` needs `image_topic` or `frame_camera`.")
    if args.two_clocks and not (args.event_topic and args.image_topic):
        raise UnjelloError("`two_clocks` applies only to `event_topic` with `image_topic`.")
    if (args.event_settings and args.event_topic) or (args.frame_settings and args.image_topic):
        raise UnjelloError("`event_settings` and `frame_settings` apply only to cameras, not to topics.")
