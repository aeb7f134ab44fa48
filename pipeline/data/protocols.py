"""Protocol look-up by name. Each data set declares its own, in its file under datasets/."""

from ..errors import DepthcalError
from .datasets import get_dataset
from .evaluation_protocol import Box, EvaluationProtocol

__all__ = ["Box", "EvaluationProtocol", "get_backbone_window", "get_protocol", "get_training_protocol"]


def get_protocol(dataset: str, name: str | None = None) -> EvaluationProtocol:
    """Return the data set's protocol of that name, or its default."""
    protocols = get_dataset(dataset).protocols
    for protocol in protocols:
        if name in (None, protocol.name):
            return protocol
    raise DepthcalError(f"{dataset} has no protocol {name!r}. Choose from: {', '.join(p.name for p in protocols)}.")


def get_training_protocol(dataset: str) -> EvaluationProtocol:
    """Return the protocol that the loss, the cached oracle and the sketch share."""
    reader = get_dataset(dataset)
    return reader.training or reader.protocols[0]


def get_backbone_window(dataset: str, height: int, width: int) -> Box:
    """Return the region of a frame that is input to the backbone. Every protocol's box lies inside it."""
    return get_dataset(dataset).get_window(height, width)
