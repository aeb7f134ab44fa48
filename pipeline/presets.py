"""The paper's frozen models, by name. The paper states no input sizes or CLIP variant, so these are RSA's."""

from dataclasses import dataclass

from .errors import DepthcalError

CLIP_RN50 = "RN50-quickgelu/openai"


@dataclass(frozen=True)
class BackboneConfig:
    """The arguments of `load_backbone` for one data set."""

    backbone: str
    size: int | tuple[int, int]
    """A short side, or an exact (height, width)."""
    keep_border: bool = True
    """The paper's backbone receives NYUv2's white border."""


@dataclass(frozen=True)
class Preset:
    indoor: BackboneConfig
    """For NYUv2 and, zero-shot, SUN RGB-D."""
    outdoor: BackboneConfig
    """For KITTI and, zero-shot, DDAD. The short side turns KITTI's 352x1216 crop into the size that RSA uses."""
    text_encoder: str = CLIP_RN50

    def get_backbone_config(self, dataset: str) -> BackboneConfig:
        configs = {"nyu": self.indoor, "sunrgbd": self.indoor, "kitti": self.outdoor, "ddad": self.outdoor}
        if dataset not in configs:
            raise DepthcalError(
                f"The presets cover {', '.join(configs)}. For {dataset}, give --backbone and --text-encoder instead."
            )
        return configs[dataset]


PRESETS = {
    "paper-depth-anything": Preset(
        BackboneConfig("LiheYoung/depth-anything-small-hf", (434, 560)),
        BackboneConfig("LiheYoung/depth-anything-small-hf", 350),
    ),
    "paper-dpt": Preset(
        BackboneConfig("weights/dpt_hybrid_nyu-2ce69ec7.pt", 480),
        BackboneConfig("weights/dpt_hybrid_kitti-cb926ef4.pt", 352),
    ),
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise DepthcalError(f"Unknown preset {name!r}. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]
