# mypy: ignore-errors
"""The functions of `resizing` in ONNX Script, for batches in which each image has its own margins."""

from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op


@script()
def _resize_input(images: FLOAT, margins: INT64, size: INT64) -> FLOAT:
    resized = op.SequenceEmpty()
    for index in range(op.Gather(op.Shape(images), 0)):
        margin = op.Gather(margins, index)
        ends = op.Shape(images, start=2) - op.Gather(margin, [1, 3])
        crop = op.Slice(op.Unsqueeze(op.Gather(images, index), [0]), op.Gather(margin, [0, 2]), ends, [2, 3])
        # torch resizes uint8 horizontally and then vertically, and rounds after each pass.
        sizes = op.Concat(op.Shape(crop, end=3), op.Gather(size, [1]), axis=0)
        crop = op.Resize(crop, None, None, sizes, mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1)
        crop = op.Clip(op.Round(crop), 0.0, 255.0)
        sizes = op.Concat(op.Shape(crop, end=2), size, axis=0)
        crop = op.Resize(crop, None, None, sizes, mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1)
        resized = op.SequenceInsert(resized, op.Clip(op.Round(crop), 0.0, 255.0))
    return op.ConcatFromSequence(resized, axis=0)


@script()
def _resize_output(y: FLOAT, margins: INT64, size: INT64) -> FLOAT:
    resized = op.SequenceEmpty()
    for index in range(op.Gather(op.Shape(y), 0)):
        margin = op.Gather(margins, index)
        crop_size = size - op.Gather(margin, [0, 2]) - op.Gather(margin, [1, 3])
        crop = op.Resize(op.Gather(y, index), None, None, crop_size, mode="cubic", cubic_coeff_a=-0.75)
        resized = op.SequenceInsert(resized, op.Pad(crop, op.Gather(margin, [0, 2, 1, 3]), mode="edge"))
    return op.ConcatFromSequence(resized, axis=0, new_axis=1)


def _stack_sides(height, width):
    """Return the 1-D tensor (height, width). Each side is a Python int or a symbolic scalar."""
    sides = [op.Constant(value_int=side) if isinstance(side, int) else side for side in (height, width)]
    return op.Concat(*(op.Reshape(side, [1]) for side in sides), axis=0)


def translate_resize_input(images, margins, height, width):
    return _resize_input(images, margins, _stack_sides(height, width))


def translate_resize_output(y, margins, height, width):
    return _resize_output(y, margins, _stack_sides(height, width))
