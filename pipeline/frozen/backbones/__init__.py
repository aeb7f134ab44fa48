"""Relative-depth backbones."""

from .fingerprint import resolve_backbone_id
from .registry import DEFAULT_BACKBONE, identify_backbone, load_backbone, load_backbone_by_id

__all__ = ["DEFAULT_BACKBONE", "identify_backbone", "load_backbone", "load_backbone_by_id", "resolve_backbone_id"]
