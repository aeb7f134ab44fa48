"""What each of transformers' depth architectures outputs, and which of its modules provide the features."""

from dataclasses import dataclass
from typing import Any

from ...errors import DepthcalError


@dataclass(frozen=True)
class Architecture:
    """Module paths are relative to the `...ForDepthEstimation` model."""

    outputs_depth: bool | None
    """Whether `predicted_depth` increases with distance. None if that depends on the checkpoint."""
    pyramid: str = "neck.convs"
    """The module, or list of modules, whose inputs are the multi-scale maps of Eq. 6."""
    fusion: str = "neck.fusion_stage"
    """The module, or list of modules, whose outputs are the decoder's fused maps."""
    encoder: str = "backbone|dpt"
    """A regular expression for the path of the encoder."""


ARCHITECTURES = {
    # Canopy height in overhead images: a greater height is nearer to the camera, like inverse depth.
    "chmv2": Architecture(outputs_depth=False, pyramid="head.convs", fusion="head.fusion_layers"),
    "depth_anything": Architecture(outputs_depth=None),
    # Canonical inverse depth. Only its processor's post-processing, which is not applied, converts it to metres.
    "depth_pro": Architecture(
        outputs_depth=False, pyramid="fusion_stage", fusion="fusion_stage", encoder=r"depth_pro\.encoder\.image_encoder"
    ),
    "dpt": Architecture(outputs_depth=None),
    "glpn": Architecture(outputs_depth=True, pyramid="decoder", fusion="decoder", encoder="glpn"),
    # The output is depth, normalized to the range of the depth prompt. No prompt is given here.
    "prompt_depth_anything": Architecture(outputs_depth=True),
    "tipsv2_dpt": Architecture(outputs_depth=True),
    "zoedepth": Architecture(outputs_depth=True),
}

DPT_ENCODER_TYPES = {None: "relative", "bit": "relative", "beit": "relative", "swinv2": "relative", "dinov2": "metric"}
"""DPT's configuration does not state its output. These are the types of the published checkpoints by encoder:
Intel's MiDaS models give inverse depth, and Meta's DINOv2 models give metres."""


def get_architecture(source: str, config: dict[str, Any]) -> Architecture:
    """Return the entry for the `model_type` in `config`, the config.json of `source`."""
    if (model_type := config["model_type"]) not in ARCHITECTURES:
        raise DepthcalError(
            f"{source} has model_type {model_type!r}, for which it is not known whether the output is depth or "
            f"inverse depth. Use a depth model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]


def is_depth_output(source: str, config: dict[str, Any]) -> bool:
    """Return whether the output of `source` must be inverted. Raise `DepthcalError` if `config` does not tell."""
    if (outputs_depth := get_architecture(source, config).outputs_depth) is not None:
        return outputs_depth
    encoder_type = (config.get("backbone_config") or {}).get("model_type", config.get("backbone"))
    default_type = DPT_ENCODER_TYPES.get(encoder_type) if config["model_type"] == "dpt" else "relative"
    output_type = config.get("depth_estimation_type", default_type)
    if output_type not in ("relative", "metric"):
        raise DepthcalError(
            f"Cannot tell whether {source} outputs depth or inverse depth. In its config.json, set "
            '"depth_estimation_type" to "metric" for depth or to "relative" for inverse depth.'
        )
    return output_type == "metric"


def has_native_network(source: str, config: dict[str, Any]) -> bool:
    """Return whether one of `registry.FAMILIES` implements `config`. Other models use the transformers adapter."""
    if is_depth_output(source, config):
        return False
    encoder = config.get("backbone_config") or {}
    if config["model_type"] == "depth_anything":
        required = {"hidden_act": "gelu", "apply_layernorm": True, "head_in_index": -1, "patch_size": 14}
        required |= {"model_type": "dinov2" if "model_type" in encoder else "depth_anything", "use_swiglu_ffn": False}
        has_four_taps = not encoder or len(encoder.get("out_indices") or []) == 4
        return has_four_taps and all((config | encoder).get(key, value) == value for key, value in required.items())
    required = {"readout_type": "project", "add_projection": False, "use_batch_norm_in_fusion_residual": False}
    is_hybrid = config["model_type"] == "dpt" and bool(config.get("is_hybrid"))
    return is_hybrid and all(config.get(key, value) == value for key, value in required.items())
