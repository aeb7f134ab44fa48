"""The native forward passes against transformers', and against timm's for DPT's original layout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForDepthEstimation, DPTImageProcessor

from depthcal.frozen.backbones import load_backbone
from tests.backbones.images import make_image
from tests.tiny import randomize_parameters, write_tiny_backbone, write_tiny_dpt

pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    assert expected.std() > 0.01
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)


def pool_maps(maps):
    return torch.cat([x.mean((2, 3)) for x in maps], 1)


def record_outputs(*modules):
    """Return a list that receives the modules' outputs, in the order in which they are computed."""
    outputs = []
    for module in modules:
        module.register_forward_hook(lambda module, args, output: outputs.append(output))
    return outputs


def normalize_image(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1


@pytest.mark.parametrize(("shape", "size"), [((90, 120), (56, 70)), ((56, 56), (56, 56)), ((50, 31), (84, 56))])
def test_depth_anything_equals_transformers(tmp_path, shape, size):
    image, model_directory = make_image(*shape), write_tiny_backbone(tmp_path)
    model = AutoModelForDepthEstimation.from_pretrained(model_directory)
    stages = record_outputs(model.neck.reassemble_stage, model.neck)
    hidden = record_outputs(*(layer.mlp.activation_fn for layer in model.backbone.encoder.layer[-3::2]))
    processor = DPTImageProcessor.from_pretrained(model_directory, keep_aspect_ratio=False)
    pixels = processor(image, size={"height": size[0], "width": size[1]}, return_tensors="pt").pixel_values
    y = model(pixels).predicted_depth

    actual = load_backbone(model_directory, precision="float32").run([image])
    assert_close(actual.y, F.interpolate(y[None], shape, mode="bicubic", align_corners=False)[0])
    assert_close(actual.features["pyramid"], pool_maps(stages[0]))
    assert_close(actual.features["fusion"], pool_maps(stages[1]))
    assert_close(actual.features["hidden"], torch.cat([x[:, 1:].mean(1) for x in hidden], 1))
    assert actual.features["level"].item() == pytest.approx(y.mean().item(), rel=1e-4)


def test_dpt_equals_transformers_on_square_input(tmp_path):
    image, model_directory = make_image(64, 64), write_tiny_dpt(tmp_path)
    model = AutoModelForDepthEstimation.from_pretrained(model_directory)
    stages = record_outputs(model.neck.reassemble_stage, model.neck)
    y = model(normalize_image(image)).predicted_depth

    actual = load_backbone(model_directory, precision="float32").run([image])
    assert_close(actual.y, y)
    assert_close(actual.features["pyramid"], pool_maps(stages[0]))
    assert_close(actual.features["fusion"], pool_maps(stages[1]))


def test_dpt_equals_transformers_modules_on_rectangular_input(tmp_path):
    image, model_directory = make_image(64, 160), write_tiny_dpt(tmp_path)
    model = AutoModelForDepthEstimation.from_pretrained(model_directory)
    embedded = model.dpt.embeddings(normalize_image(image), interpolate_pos_encoding=True)
    layers = record_outputs(*model.dpt.encoder.layer[2:])
    model.dpt.encoder(embedded.last_hidden_states)
    y = model.head(model.neck([*embedded.intermediate_activations, *layers], 4, 10))
    assert_close(load_backbone(model_directory, precision="float32").run([image]).y, y)


def make_container(**children):
    return nn.ModuleDict(children)


class OriginalDpt(nn.Module):
    """A narrow DPT-Hybrid with the module tree of isl-org/DPT, on the timm classes that it is built from."""

    def __init__(self, width=128, features=16):
        from functools import partial

        from timm.layers import HybridEmbed, StdConv2dSame
        from timm.models import ResNetV2, VisionTransformer

        super().__init__()
        resnet = ResNetV2(
            layers=(2, 1, 2),
            channels=(128, 128, 128),
            stem_chs=32,
            num_classes=0,
            global_pool="",
            preact=False,
            stem_type="same",
            conv_layer=partial(StdConv2dSame, eps=1e-8),
        )
        embed = partial(HybridEmbed, backbone=resnet)
        vit = VisionTransformer(64, 1, embed_dim=width, depth=12, num_heads=2, mlp_ratio=1, embed_layer=embed)

        def make_conv(inputs=features, outputs=features, **options):
            return nn.Conv2d(inputs, outputs, 3, padding=1, **options)

        def make_reassemble(*more):
            readout = make_container(project=nn.Sequential(nn.Linear(2 * width, width), nn.GELU()))
            return nn.Sequential(readout, nn.Identity(), nn.Identity(), nn.Conv2d(width, 24, 1), *more)

        def make_refine_block():
            units = {f"resConfUnit{i}": make_container(conv1=make_conv(), conv2=make_conv()) for i in (1, 2)}
            return make_container(out_conv=nn.Conv2d(features, features, 1), **units)

        self.pretrained = make_container(
            model=vit, act_postprocess3=make_reassemble(), act_postprocess4=make_reassemble(make_conv(24, 24, stride=2))
        )
        self.enlarge = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        head = make_conv(outputs=8), self.enlarge, make_conv(8, 32), nn.ReLU(), nn.Conv2d(32, 1, 1), nn.ReLU()
        self.scratch = make_container(
            **{f"layer{i}_rn": make_conv(inputs, bias=False) for i, inputs in enumerate((128, 128, 24, 24), 1)},
            **{f"refinenet{i}": make_refine_block() for i in range(1, 5)},
            output_conv=nn.Sequential(*head),
        )

    def forward(self, pixels):
        vit, grid = self.pretrained.model, (pixels.shape[2] // 16, pixels.shape[3] // 16)
        layers = record_outputs(*vit.patch_embed.backbone.stages[:2], vit.blocks[8], vit.blocks[11])
        patches = vit.patch_embed.proj(vit.patch_embed.backbone(pixels))
        patches = patches + F.interpolate(vit.pos_embed[:, 1:].mT.unflatten(2, (4, 4)), grid, mode="bilinear")
        vit.blocks(torch.cat([vit.cls_token + vit.pos_embed[:, :1], patches.flatten(2).mT], 1))
        for i in (2, 3):
            steps, x = self.pretrained[f"act_postprocess{i + 1}"], layers[i]
            x = steps[0].project(torch.cat([x[:, 1:], x[:, :1].expand_as(x[:, 1:])], 2))
            layers[i] = steps[3:](x.mT.unflatten(2, grid))

        def apply_residual(unit, x):
            return unit.conv2(unit.conv1(x.relu()).relu()) + x

        path = None
        for i in (4, 3, 2, 1):
            block, x = self.scratch[f"refinenet{i}"], self.scratch[f"layer{i}_rn"](layers[i - 1])
            x = x if path is None else path + apply_residual(block.resConfUnit1, x)
            path = block.out_conv(self.enlarge(apply_residual(block.resConfUnit2, x)))
        return self.scratch.output_conv(path)[:, 0], layers


@pytest.fixture(scope="module")
def original_dpt():
    model = randomize_parameters(OriginalDpt(), 0)
    model.scratch.output_conv[4].weight.data.abs_()
    return model


def test_dpt_in_its_original_layout_equals_timm(tmp_path, original_dpt):
    assert "pretrained.model.blocks.0.attn.qkv.weight" in original_dpt.state_dict()
    torch.save(original_dpt.state_dict(), tmp_path / "dpt_hybrid.pt")
    image = make_image(64, 96)
    y, pyramid = original_dpt(normalize_image(image))

    actual = load_backbone(tmp_path / "dpt_hybrid.pt", size=64, precision="float32").run([image])
    assert_close(actual.y, y)
    assert_close(actual.features["pyramid"], pool_maps(pyramid))
    reduced = load_backbone(tmp_path / "dpt_hybrid.pt", size=64, precision="bfloat16").run([image])
    assert (reduced.y - y).abs().mean() < 0.03 * y.mean()


@pytest.mark.parametrize(
    ("name", "frame"), [("dpt_hybrid_nyu-2ce69ec7.pt", (480, 640)), ("dpt_hybrid_kitti-cb926ef4.pt", (352, 1216))]
)
def test_fine_tuned_dpt_input_size_equals_frame_size(tmp_path, original_dpt, name, frame):
    torch.save({"model": original_dpt.state_dict(), "optimizer": {}}, tmp_path / name)
    assert load_backbone(tmp_path / name).get_input_size(*frame) == frame
