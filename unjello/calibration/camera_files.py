"""Parses the cameras in Kalibr, ROS, OpenCV and DV calibration files."""

import json
import re
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml

from unjello.core.camera_geometry import CameraIntrinsics, to_transform

_DV_DISTORTION_MODELS = {"none": "none", "radialtangential": "radtan", "equidistant": "equidistant"}


class ImportedCamera(NamedTuple):
    name: str
    intrinsics: CameraIntrinsics
    from_first: np.ndarray | None = None  # 4x4, from the file's first camera's coordinates to this camera's
    from_imu: np.ndarray | None = None


class _Loader(yaml.SafeLoader):
    """Also reads OpenCV's `!!opencv-matrix`, as a mapping."""


_Loader.add_constructor("tag:yaml.org,2002:opencv-matrix", lambda loader, node: loader.construct_mapping(node, True))  # type: ignore[arg-type]


def parse_tree(text: str) -> Any:
    """Parse JSON, YAML or OpenCV's XML into dictionaries and lists."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as in text copied from a web page
    if text.lstrip().startswith("{"):
        return json.loads(text)
    if text.lstrip().startswith("<"):
        storage = cv2.FileStorage(text.strip(), cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        return _convert_node(storage.root())
    return yaml.load(re.sub(r"(?m)^%YAML.*", "", text), _Loader)  # OpenCV's `%YAML:1.0` is not valid YAML


def parse_cameras(tree: dict[str, Any]) -> list[ImportedCamera]:
    if "cameras" in tree:
        return _parse_dv_cameras(tree)
    nodes = {name: node for name, node in {"": tree, **tree}.items() if isinstance(node, dict)}
    if kalibr_nodes := {name: node for name, node in nodes.items() if "intrinsics" in node}:
        return _parse_kalibr_cameras(kalibr_nodes)
    is_fisheye = bool(tree.get("use_fisheye_model") or tree.get("fisheye_model"))
    return [
        ImportedCamera(str(node.get("camera_name", name)), intrinsics)
        for name, node in nodes.items()
        if "camera_matrix" in node and (intrinsics := _parse_matrix_intrinsics(node, is_fisheye))
    ]


def _convert_node(node: cv2.FileNode) -> Any:
    if node.isMap():
        return {key: _convert_node(node.getNode(key)) for key in node.keys()}  # noqa: SIM118
    if node.isSeq():
        return [_convert_node(node.at(index)) for index in range(node.size())]
    return node.string() if node.isString() else node.real()


def _to_floats(values: Any) -> tuple[float, ...]:
    """DV stores numbers as strings, and YAML 1.1 reads `1e-05` as one."""
    return tuple(map(float, values or ()))


def _parse_matrix_intrinsics(node: dict[str, Any], is_fisheye: bool) -> CameraIntrinsics | None:
    """ROS's camera_info and OpenCV's files have one camera at the root; DV's XML has one in each child."""
    matrix, coefficients = (_to_floats(node[key]["data"]) for key in ("camera_matrix", "distortion_coefficients"))
    model = node.get("distortion_model", "equidistant" if is_fisheye else "plumb_bob")
    if not any(coefficients[8:]):  # OpenCV pads its rational model to 14 coefficients
        coefficients = coefficients[:8]
    size = int(node["image_width"]), int(node["image_height"])
    return CameraIntrinsics.from_camera_info(*size, model, coefficients, matrix)


def _parse_kalibr_cameras(nodes: dict[str, dict[str, Any]]) -> list[ImportedCamera]:
    """Each camera's `T_cn_cnm1` is from the previous camera's coordinates to its own."""
    cameras = list[ImportedCamera]()
    for name, node in sorted(nodes.items(), key=lambda item: (len(item[0]), item[0])):
        (*parameters, fx, fy, cx, cy), (width, height) = _to_floats(node["intrinsics"]), node["resolution"]
        model = str(node.get("distortion_model", "none")).lower().replace("radial-tangential", "radtan")
        coefficients = _to_floats(node.get("distortion_coeffs", node.get("distortion_coefficients")))
        intrinsics = CameraIntrinsics(
            (int(width), int(height)),
            (fx, fy),
            (cx, cy),
            model,
            coefficients,
            str(node.get("camera_model", "pinhole")).lower(),
            tuple(parameters),
        )
        from_previous, from_imu = (_get_transform(node, key) for key in ("T_cn_cnm1", "T_cam_imu"))
        from_first = None if cameras else np.eye(4)
        if cameras and from_previous is not None and cameras[-1].from_first is not None:
            from_first = from_previous @ cameras[-1].from_first
        elif cameras and from_imu is not None and cameras[0].from_imu is not None:
            from_first = from_imu @ np.linalg.inv(cameras[0].from_imu)
        cameras.append(ImportedCamera(f"{name} {node.get('rostopic', '')}".strip(), intrinsics, from_first, from_imu))
    return cameras


def _parse_dv_cameras(tree: dict[str, Any]) -> list[ImportedCamera]:
    """A camera's `transformationToC0` is, despite its name, from C0 to that camera, as DV's rectification uses it."""
    imus = list((tree.get("imus") or {}).values())
    imu_to_first = _get_transform(imus[0], "transformationToC0") if len(imus) == 1 else None
    cameras = []
    for node in tree["cameras"].values():
        (width, height), (fx, fy), (cx, cy) = (
            _to_floats(node[key]) for key in ("resolution", "focalLength", "principalPoint")
        )
        model = _DV_DISTORTION_MODELS[node["distortionModel"].lower()]
        coefficients = _to_floats(node["distortionCoefficients"]) if model != "none" else ()
        intrinsics = CameraIntrinsics((int(width), int(height)), (fx, fy), (cx, cy), model, coefficients)
        from_first = _get_transform(node, "transformationToC0")
        from_imu = None if from_first is None or imu_to_first is None else from_first @ imu_to_first
        cameras.append(ImportedCamera(str(node.get("name", "")), intrinsics, from_first, from_imu))
    return cameras


def _get_transform(node: dict[str, Any], key: str) -> np.ndarray | None:
    return np.array(to_transform(node[key], key)) if node.get(key) else None
