"""The exportable module against `Backbone.run`, in torch and in onnxruntime."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from depthcal.frozen.backbones import load_backbone
from depthcal.frozen.backbones.exportable import ExportableBackbone
from depthcal.frozen.backbones.preprocessing import compute_input_size
from tests.backbones.images import add_white_border, make_image
from tests.tiny import write_tiny_backbone, write_tiny_dpt

BATCHES = [
    [add_white_border(make_image(230, 310), 4, 6, 0, 5), make_image(240, 315), make_image(240, 315, seed=1)],
    [make_image(40, 33)],
    [make_image(60, 400)],
]


def stack_images(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float().contiguous()


@pytest.mark.parametrize("settings", [{}, {"keep_border": True, "size": (42, 70)}])
def test_module_equals_run(model_directory, settings):
    backbone = load_backbone(model_directory, precision="float32", **settings)
    module = backbone.build_exportable()
    for images in BATCHES:
        expected = backbone.run(images)
        torch.testing.assert_close(module(stack_images(images)), (expected.y, expected.features), rtol=1e-4, atol=1e-4)


@given(st.integers(200, 8000), st.integers(200, 8000), st.sampled_from([266, 300, 518]))
@example(480, 720, 266)  # 28.5 patches
def test_input_size_equals_python_rule(height, width, size):
    module = ExportableBackbone(torch.nn.Identity(), 14, size, keep_border=False)
    assert tuple(module._compute_input_size(height, width)) == compute_input_size(height, width, size, 14)


@pytest.mark.integration
@pytest.mark.parametrize("write_model", [write_tiny_backbone, write_tiny_dpt])
def test_onnx_model_accepts_any_batch_and_image_size(tmp_path, write_model):
    onnxruntime = pytest.importorskip("onnxruntime")
    backbone = load_backbone(write_model(tmp_path), size=128, precision="float32")
    module, dynamic = backbone.build_exportable(), torch.export.Dim.DYNAMIC
    program = torch.onnx.export(
        module,
        (stack_images([make_image(90, 120)] * 2),),
        dynamic_shapes=({0: dynamic, 2: dynamic, 3: dynamic},),
        custom_translation_table=module.get_onnx_translations(),
        verbose=False,
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for images in BATCHES:
        expected = backbone.run(images)
        outputs = session.run(None, {"images": stack_images(images).numpy()})
        for actual, reference in zip(outputs, [expected.y, *expected.features.values()], strict=True):
            # torch's uint8 resize uses fixed-point weights, so a few input pixels differ by one level.
            assert np.abs(actual - reference.numpy()).mean() < 0.005 * reference.abs().mean()
