"""The ONNX graph from images to metric depth."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..kernels import metric_depth
from .prediction import compute_bounds, compute_sky_threshold, is_in_range
from .predictor import Predictor

if TYPE_CHECKING:
    import onnx

INPUT_NAMES = ("image", "focal")
OUTPUT_NAMES = ("depth", "near", "far", "out_of_range", "novelty")


class DepthGraph(nn.Module):
    """Maps uint8 RGB (B, H, W, 3) and focal lengths (B,) in pixels to `OUTPUT_NAMES`.

    A focal length of NaN is unknown. One of 0 selects `default_focal`, which is in short sides and may be NaN.
    """

    def __init__(self, predictor: Predictor, caption: str | None, default_focal: float) -> None:
        super().__init__()
        self.backbone, self.heads = predictor.backbone.build_exportable(), predictor.heads.model
        self.text = None if caption is None else nn.Buffer(predictor.embed_caption(caption)[0])
        self.default_focal = nn.Buffer(torch.tensor(default_focal))
        self.trusted_range, self.backbone_index = predictor.heads.depth_range, predictor.backbone_index

    def forward(self, image: Tensor, focal: Tensor) -> tuple[Tensor, ...]:
        batch_size, height, width, _ = image.shape
        y, features = self.backbone(image.permute(0, 3, 1, 2).float())
        short_side = torch.minimum(torch.full_like(focal, height), torch.full_like(focal, width))
        relative_focal = torch.where(focal <= 0, self.default_focal, focal / short_side)
        text = None if self.text is None else self.text.expand(batch_size, -1)
        calibration = self.heads(features, text, relative_focal, self.backbone_index)
        alpha, beta = calibration.alpha[:, None, None], calibration.beta[:, None, None]
        depth = metric_depth(y, alpha, beta)
        is_sky = y <= compute_sky_threshold(y.mean((1, 2), keepdim=True), alpha, beta)
        near, far = compute_bounds(depth, calibration.spread[:, None, None])
        return depth, near, far, is_sky | ~is_in_range(depth, self.trusted_range), calibration.novelty


def trace_graph(graph: DepthGraph) -> "onnx.ModelProto":
    """Return `graph` as an ONNX model whose batch size, height and width are dynamic."""
    example = torch.zeros(2, 240, 320, 3, dtype=torch.uint8), torch.zeros(2)
    with torch.no_grad():
        program = torch.onnx.export(
            graph.eval(),
            example,
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES,
            dynamic_shapes=({0: "batch", 1: "height", 2: "width"}, {0: "batch"}),
            custom_translation_table=graph.backbone.get_onnx_translations(),  # type: ignore[operator]
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    return program.model_proto


def make_batch_optional(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """Return a copy of `model` in which the batch axis and the `focal` input may both be omitted."""
    import onnx
    from onnxscript import ir

    renamed = ir.serde.deserialize_model(model)
    for value in (*renamed.graph.inputs, *renamed.graph.outputs):
        value.name = f"batched_{value.name}"
    model = ir.serde.serialize_model(renamed)
    adapter = onnx.parser.parse_graph("""
        adapter (uint8[] image, optional(float[]) focal) => (float[] depth) {
            any_length = Constant <value_ints = [-1]> ()
            adapter_image_shape = Shape <start = -3> (image)
            adapter_batch_shape = Concat <axis = 0> (any_length, adapter_image_shape)
            batched_image = Reshape (image, adapter_batch_shape)
            adapter_batch_size = Shape <end = 1> (batched_image)
            has_focal = OptionalHasElement (focal)
            focal_lengths = If (has_focal) <
                then_branch = given () => (float[N] given_lengths) {
                    given_focal = OptionalGetElement (focal)
                    given_lengths = Reshape (given_focal, any_length)
                },
                else_branch = omitted () => (float[1] adapter_zero) {
                    adapter_zero = Constant <value_floats = [0.0]> ()
                }
            >
            batched_focal = Expand (focal_lengths, adapter_batch_size)
            adapter_map_shape = Shape <end = -1> (image)
            adapter_scalar_shape = Shape <end = -3> (image)
        }
    """)
    graph = model.graph
    for node in reversed(adapter.node):
        graph.node.insert(0, node)
    del graph.input[:]
    graph.input.extend(adapter.input)
    for output, name in zip(graph.output, OUTPUT_NAMES, strict=True):
        shape = "adapter_scalar_shape" if name == "novelty" else "adapter_map_shape"
        graph.node.append(onnx.helper.make_node("Reshape", [output.name, shape], [name]))
        output.name = name
        output.type.tensor_type.ClearField("shape")
    return model
