"""Load models through their libraries without console output, remote code or randomly initialized weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DepthcalError
from . import hub

if TYPE_CHECKING:
    import torch


@contextmanager
def wrap_load_errors(source: str, kind: str) -> Iterator[None]:
    """Convert any exception raised while loading `source` to a `DepthcalError` that names the expected `kind`."""
    try:
        yield
    except DepthcalError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise DepthcalError(
            f"Cannot use {source} ({type(error).__name__}: {reason}). It must be {kind}, with safetensors weights."
        ) from error


@contextmanager
def suppress_model_output() -> Iterator[None]:
    """Apply `hub.suppress_hub_output`, and disable transformers' own progress bars."""
    import transformers

    bars_enabled = transformers.logging.is_progress_bar_enabled()
    with hub.suppress_hub_output():
        transformers.logging.disable_progress_bar()
        try:
            yield
        finally:
            if bars_enabled:
                transformers.logging.enable_progress_bar()


def load_pretrained_model(
    auto_class: Any,
    directory: Path,
    dtype: "torch.dtype",
    device: "torch.device",
    *,
    optional_weights: str = r"pooler\.",
    use_safetensors: bool = True,
) -> Any:
    """Return the model in `directory` in inference mode.

    Args:
        optional_weights: Regular expression for the names of unused weights, which the checkpoint may omit.
        use_safetensors: If False, read `pytorch_model.bin` with torch's restricted unpickler.

    Raises:
        ValueError: If the checkpoint omits any other weight.
    """
    with suppress_model_output():
        model, report = auto_class.from_pretrained(
            directory, dtype=dtype, use_safetensors=use_safetensors, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if not re.match(optional_weights, key)):
        raise ValueError(f"its file lacks {len(missing)} of the weights, such as {missing[0]}")
    return model.to(device).eval().requires_grad_(False)
