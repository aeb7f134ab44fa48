"""Frozen text encoders."""

from .encoder import TOLERANCE, TextEncoder
from .registry import DEFAULT_TEXT_ENCODER, identify_text_encoder, load_text_encoder

__all__ = ["DEFAULT_TEXT_ENCODER", "TOLERANCE", "TextEncoder", "identify_text_encoder", "load_text_encoder"]
