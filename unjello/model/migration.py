"""Converts the header and tensor names of weights format 1 to format 2, so that the network's output is unchanged."""

from typing import Any

_TMA_CONFIG_KEYS = {
    "guided": "has_base_model",
    "time_aware": "is_time_aware",
    "deformable": "is_deformable",
    "two_streams": "has_two_streams",
    "heads": "head_count",
    "window": "window_size",
    "encoder_layers": "encoder_layer_count",
    "decoder_layers": "decoder_layer_count",
    "points": "point_count",
}
_ATTENTION_MODULES = {"ask": "query_projection", "answer": "key_value_projection", "merge": "output_projection"}
_MODULES = {
    "live": {},
    "tma": _ATTENTION_MODULES
    | {
        "guide": "base_model",
        "to_frame": "transformer.frame_layers",
        "to_events": "transformer.event_layers",
        "decoder": "transformer.decoder",
        "join": "transformer.fusion",
        "single": "transformer.joint_layers",
        "value": "value_projection",
        "from_fine": "fine_projection",
        "from_coarse": "coarse_projection",
        "at_half": "half_encoder",
        "to_quarter": "quarter_encoder",
        "to_queries": "query_bias_projection",
        "from_cells": "token_upsampling",
        "from_quarter": "quarter_upsampling",
        "at_quarter": "quarter_decoder",
        "along_rows": "row_context",
        "last": "half_decoder",
    },
    "jamnet": _ATTENTION_MODULES
    | {
        "within": "self_attention",
        "across": "cross_attention",
        "begin": "embedding_trunk",
        "state": "hidden_projection",
    },
}


def migrate_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return `header` with format 2's `variant` and `config`. Its `version` stays 1, as the tensor names do."""
    architecture, config = header["architecture"], header["config"]
    if architecture == "tma":
        config = {_TMA_CONFIG_KEYS.get(key, key): value for key, value in config.items()} | {
            "offset_scale": 1.0 if config["guided"] else 4.0,
            "uses_flip_averaging": True,
            "masks_padding": False,
            "has_position_bias": False,
            "uses_paper_time_codes": False,
        }
    elif architecture == "jamnet":
        channels, block_count = config.get("top", (32, 0))
        dilations = [2 if config["guided"] else 1] * config["blocks"]
        config = {
            "encoder_channels": config["encoder"],
            "embedding_channels": channels,
            "embedding_block_count": block_count,
            "levels": [[8 >> index, width, dilations] for index, width in enumerate(config["decoder"])],
            "hidden_channels": config["hidden"],
            "is_guided": config["guided"],
        }
    return header | {"variant": architecture, "config": config}


def migrate_tensor_name(architecture: str, name: str) -> str:
    """The live network's names, in `tma` too, are left to `migrate_live_tensors`."""
    return ".".join(_MODULES[architecture].get(part, part) for part in name.split("."))
