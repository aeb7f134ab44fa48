"""Data sets, protocols, manifests and image files as NumPy arrays. This package does not depend on models."""

from .manifest import write_manifest
from .packed_list import PackedList
from .protocols import Box, EvaluationProtocol, get_backbone_window, get_protocol, get_training_protocol
from .splits import find_splits, list_frame_files, load_depth, load_image
from .types import Camera, Depth, Frame, Split, get_output_name

__all__ = [
    "Box",
    "Camera",
    "Depth",
    "EvaluationProtocol",
    "Frame",
    "PackedList",
    "Split",
    "find_splits",
    "get_backbone_window",
    "get_output_name",
    "get_protocol",
    "get_training_protocol",
    "list_frame_files",
    "load_depth",
    "load_image",
    "write_manifest",
]
