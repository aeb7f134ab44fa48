"""Generated inputs of realistic sizes, shared by the topics."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from depthcal.demo.scenes import render_scene
from depthcal.kernels import Pixels, compute_adamw_hyperparameters, create_moments
from depthcal.utils.concurrency import map_in_threads
from tests.tiny import write_depth_anything_processor

BATCH_SIZE, MAP_SIZE = 8, (480, 640)
MAP_PIXELS = MAP_SIZE[0] * MAP_SIZE[1]
FEATURE_WIDTHS, TEXT_WIDTH = {"pyramid": 720, "fusion": 256, "hidden": 3072}, 1024
"""The widths of Depth Anything Small and CLIP RN50."""
LAYER_SHAPES = (TEXT_WIDTH, 256), (256, 256), (256, 256), (256, 4), (720, 256), (256, 256), (256, 2)
"""The (inputs, outputs) of each layer of the paper's two heads."""
WEIGHT_COUNT = sum(inputs * outputs for inputs, outputs in LAYER_SHAPES)
PAPER_FRAME_COUNT = 47_389
PHOTO_SIZES = {"640 x 480": MAP_SIZE, "12 MP": (3024, 4032)}
CAPTION = "A living room with a grey sofa, a low wooden table and a tall window behind them."


def create_random_maps(image_count: int, device: str = "cpu") -> Pixels:
    """Return a multiple of `BATCH_SIZE` maps of 1 to 9 m, in which a tenth of the pixels are invalid."""
    torch.manual_seed(0)
    metres = 1 + 8 * torch.rand(BATCH_SIZE * MAP_PIXELS)
    y = (5 / metres * (1 + 0.1 * torch.randn_like(metres))).half()
    depth = (1000 * metres * (torch.rand(len(metres) // 64) > 0.1).repeat_interleave(64)).to(torch.int16)
    y, depth = (plane.to(device).repeat(image_count // BATCH_SIZE) for plane in (y, depth))
    start = torch.arange(image_count, device=device) * MAP_PIXELS
    count, per_metre = torch.full_like(start, MAP_PIXELS), torch.full((image_count,), 1000.0, device=device)
    return Pixels(y, depth.view(torch.uint16), None, start, count, per_metre)


def create_random_layers(device: str = "cpu") -> list[dict]:
    """Return the keyword arguments of `linear_step` for each of `LAYER_SHAPES`."""
    layers, hyper = [], torch.tensor(compute_adamw_hyperparameters(3e-5, 0.01, 1000), device=device)
    for inputs, outputs in LAYER_SHAPES:
        shapes = {
            "weight": (inputs, outputs),
            "bias": (outputs,),
            "x": (BATCH_SIZE, inputs),
            "dy": (BATCH_SIZE, outputs),
        }
        layer = {name: torch.randn(1, *shape, device=device) for name, shape in shapes.items()}
        layers.append(layer | {"moments": create_moments(layer["weight"]), "hyper": hyper, "need_dx": inputs == 256})
    return layers


def write_depth_anything(directory: Path, input_size: int = 518) -> Path:
    """Save Depth Anything V2 Small's architecture and preprocessing, with random weights."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.DepthAnythingConfig()
    config.backbone_config.out_indices = [3, 6, 9, 12]
    torch.manual_seed(0)
    model = transformers.DepthAnythingForDepthEstimation(config)
    model.head.conv3.bias.data.fill_(3)
    model.save_pretrained(directory)
    write_depth_anything_processor(directory, input_size)
    return directory


def count_flops(model_directory: Path, input_size: tuple[int, int]) -> int:
    """Return the floating-point operations in the matrix products and convolutions of one Depth Anything pass."""
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = DepthAnythingForDepthEstimation(DepthAnythingConfig.from_pretrained(model_directory))
        model(torch.empty(1, 3, *input_size))
    return counter.get_total_flops()


class RenderedFrames:
    """RGB-D frames, as horizontal shifts of a few rooms, which are slow to render.

    The first 4 * width * `scene_count` frames are distinct.
    """

    def __init__(self, size: tuple[int, int] = MAP_SIZE, scene_count: int = 4) -> None:
        self.size, self.focal = size, 0.8 * max(size)
        self._scenes = list(map_in_threads(lambda seed: render_scene("rooms", seed, size), range(scene_count)))

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 RGB and uint16 depth in millimetres."""
        shift, scene_index = divmod(index, len(self._scenes))
        scene = self._scenes[scene_index]
        pixels = np.roll(scene.pixels, shift, 1)
        pixels[:16, :16] = 64 * (shift // self.size[1]) % 256  # a whole block, so that the difference survives JPEG
        return pixels, np.roll(np.rint(1000 * scene.depth).astype(np.uint16), shift, 1)

    def get_resized_image(self, index: int, size: tuple[int, int]) -> np.ndarray:
        return np.asarray(Image.fromarray(self[index][0]).resize(size[::-1]))

    def write_dataset(self, root: Path, frame_count: int) -> Path:
        """Write a custom data set with a training split of JPEG images and 16-bit PNG depth, like NYUv2's."""

        def write_frame(index: int) -> None:
            pixels, depth = self[index]
            Image.fromarray(pixels).save(root / f"train/rgb/{index:06d}.jpg", quality=95)
            Image.fromarray(depth).save(root / f"train/depth/{index:06d}.png", compress_level=1)

        for name in "rgb", "depth":
            (root / "train" / name).mkdir(parents=True)
        list(map_in_threads(write_frame, range(frame_count)))
        height, width = self.size
        intrinsics = {"fx": self.focal, "fy": self.focal, "cx": width / 2, "cy": height / 2, "depth_scale": 1000}
        (root / "intrinsics.json").write_text(json.dumps(intrinsics))
        return root


def write_photo(path: Path, size: tuple[int, int]) -> Path:
    """Write a rendered room as a JPEG file of `size` (height, width)."""
    Image.fromarray(RenderedFrames(scene_count=1).get_resized_image(0, size)).save(path, quality=92)
    return path
