"""Tiny random backbones of the real classes, saved as a user's would be."""

from pathlib import Path

import torch


def randomize_parameters(model, seed):
    """Give every parameter a value that matters, at a scale that keeps activations near one."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise / parameter[0].numel() ** 0.5
        else:
            parameter.data = 0.1 * noise + (0 if name.endswith("bias") else 1)
    return model.eval()


def write_depth_anything_processor(directory, size):
    """Write Depth Anything's image processor, with an input size of `size` pixels."""
    from transformers import DPTImageProcessor

    DPTImageProcessor(
        size={"height": size, "width": size},
        keep_aspect_ratio=True,
        ensure_multiple_of=14,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    ).save_pretrained(directory)


def write_tiny_backbone(directory, *, seed=0, size=56, width=32, heads=2):
    """Write a random Depth Anything whose Y is positive and varies with the image. Returns the directory."""
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

    encoder = Dinov2Config(
        hidden_size=width,
        num_hidden_layers=4,
        num_attention_heads=heads,
        image_size=56,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = DepthAnythingConfig(
        backbone_config=encoder,
        reassemble_hidden_size=width,
        neck_hidden_sizes=[4, 8, 12, 16],
        fusion_hidden_size=8,
        head_hidden_size=8,
    )
    model = randomize_parameters(DepthAnythingForDepthEstimation(config), seed)
    model.head.conv3.weight.data.abs_()
    model.head.conv3.bias.data.fill_(0.5)
    model.save_pretrained(directory)
    write_depth_anything_processor(directory, size)
    return Path(directory)


def write_tiny_dpt(directory, *, seed=0, side=64):
    """Write a random DPT-Hybrid in transformers' layout, which transformers itself runs only at `side` x `side`."""
    from transformers import BitConfig, DPTConfig, DPTForDepthEstimation, DPTImageProcessor

    resnet = BitConfig(
        global_padding="same",
        layer_type="bottleneck",
        depths=[1, 2, 1],
        embedding_size=32,
        hidden_sizes=[128, 128, 128],
        out_features=["stage1", "stage2", "stage3"],
        embedding_dynamic_padding=True,
    )
    config = DPTConfig(
        is_hybrid=True,
        backbone_config=resnet,
        backbone_featmap_shape=[1, 128, side // 16, side // 16],
        backbone_out_indices=[0, 1, 2, 3],
        image_size=side,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=4,
        num_attention_heads=2,
        neck_hidden_sizes=[128, 128, 24, 24],
        reassemble_factors=[1, 1, 1, 0.5],
        fusion_hidden_size=16,
    )
    model = randomize_parameters(DPTForDepthEstimation(config), seed)
    model.head.head[4].weight.data.abs_()
    model.save_pretrained(directory)
    DPTImageProcessor(size={"height": side, "width": side}).save_pretrained(directory)
    return Path(directory)


def _make_dinov2_config(**options):
    from transformers import Dinov2Config

    defaults = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56}
    return Dinov2Config(**defaults | {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False} | options)


def _make_adapted_model(name):
    """Return the configuration and the image processor of one of `ADAPTED_MODELS`."""
    import transformers as hf

    encoder = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 48}
    taps = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    neck = {"neck_hidden_sizes": [4, 8, 12, 16], "fusion_hidden_size": 8}
    anything = neck | {"reassemble_hidden_size": 32, "head_hidden_size": 8, "depth_estimation_type": "metric"}
    size_56, size_64 = ({"size": {"height": side, "width": side}} for side in (56, 64))
    patch_14 = size_56 | {"keep_aspect_ratio": True, "ensure_multiple_of": 14}
    match name:
        case "dpt":
            config = hf.DPTConfig(image_size=64, backbone_out_indices=[0, 1, 2, 3], **encoder, **neck)
            return config, hf.DPTImageProcessor(**size_64)
        case "dpt_dinov2":
            config = hf.DPTConfig(backbone_config=_make_dinov2_config(), **neck)
            return config, hf.DPTImageProcessor(do_resize=False, do_pad=True, size_divisor=14)
        case "dpt_swinv2":
            swin = hf.Swinv2Config(
                image_size=64, embed_dim=4, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[1, 2, 3, 4]
            )
            config = hf.DPTConfig(backbone_config=swin, neck_hidden_sizes=[4, 8, 16, 32], fusion_hidden_size=8)
            return config, hf.DPTImageProcessor(**size_64)
        case "glpn":
            widths = {"hidden_sizes": [4, 8, 12, 16], "decoder_hidden_size": 8}
            return hf.GLPNConfig(depths=[1] * 4, num_attention_heads=[1] * 4, **widths), hf.GLPNImageProcessor()
        case "zoedepth":
            beit = hf.BeitConfig(image_size=64, use_relative_position_bias=True, **encoder, **taps)
            widths = {"bottleneck_features": 8, "num_relative_features": 8, "bin_embedding_dim": 8}
            bins = [{"n_bins": 8, "min_depth": 0.001, "max_depth": 10.0}]
            config = hf.ZoeDepthConfig(backbone_config=beit, bin_configurations=bins, **widths, **neck)
            return config, hf.ZoeDepthImageProcessor(ensure_multiple_of=32, **size_64)
        case "depth_pro":
            vit = {"model_type": "dinov2", "image_size": 32, "patch_size": 8} | encoder
            config = hf.DepthProConfig(
                patch_size=32,
                intermediate_hook_ids=[1],
                intermediate_feature_dims=[8],
                scaled_images_ratios=[0.5, 1],
                scaled_images_overlap_ratios=[0.0, 0.0],
                scaled_images_feature_dims=[12, 12],
                fusion_hidden_size=8,
                use_fov_model=True,
                num_fov_head_layers=1,
                **{f"{part}_model_config": dict(vit) for part in ("image", "patch", "fov")},
            )
            return config, hf.DepthProImageProcessor(**size_64)
        case "metric_depth_anything":
            config = hf.DepthAnythingConfig(backbone_config=_make_dinov2_config(), max_depth=20, **anything)
            return config, hf.DPTImageProcessor(**patch_14)
        case "prompt_depth_anything":
            config = hf.PromptDepthAnythingConfig(backbone_config=_make_dinov2_config(), **anything)
            return config, hf.PromptDepthAnythingImageProcessor(**patch_14)
        case "tipsv2_dpt":
            vit = hf.AutoConfig.for_model("tipsv2_vision_model", image_size=56, **encoder, **taps)
            return hf.Tipsv2DptConfig(backbone_config=vit, num_depth_bins=8, **neck), hf.Tipsv2DptImageProcessor(
                **size_56
            )
        case "chmv2":
            vit = hf.AutoConfig.for_model("dinov3_vit", return_class_token=True, out_indices=[1, 2, 3, 4], **encoder)
            widths = {"fusion_hidden_size": 8, "head_hidden_size": 8, "number_output_channels": 8}
            config = hf.CHMv2Config(backbone_config=vit, post_process_channels=[4, 8, 12, 16], **widths)
            return config, hf.CHMv2ImageProcessor()
    raise ValueError(name)


ADAPTED_MODELS = {
    "chmv2": "inverse depth",
    "depth_pro": "inverse depth",
    "dpt": "inverse depth",
    "dpt_dinov2": "depth",
    "dpt_swinv2": "inverse depth",
    "glpn": "depth",
    "metric_depth_anything": "depth",
    "prompt_depth_anything": "depth",
    "tipsv2_dpt": "depth",
    "zoedepth": "depth",
}
"""Models that run through the transformers adapter, with the meaning of their `predicted_depth`."""


def write_adapted_backbone(directory, name, *, seed=0):
    """Write a random model of `ADAPTED_MODELS` whose output is positive and not saturated. Return the directory."""
    from transformers import AutoModelForDepthEstimation

    config, processor = _make_adapted_model(name)
    model = randomize_parameters(AutoModelForDepthEstimation.from_config(config), seed)
    convolutions = [m for m in getattr(model, "head", model).modules() if isinstance(m, torch.nn.Conv2d)]
    if convolutions[-1].out_channels == 1:
        convolutions[-1].weight.data.abs_().mul_(0.1)
        convolutions[-1].bias.data.fill_(0.5)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return Path(directory)
