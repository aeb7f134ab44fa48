"""Write and edit the test data set, and run the command line."""

import json
from dataclasses import asdict, replace

import numpy as np
from click.testing import CliRunner
from PIL import Image

from depthcal.commands import main
from depthcal.extract import extract

SIZE = 36, 48


def generate_frame(seed, size=SIZE):
    """Return an image whose red channel is affine in inverse depth, and depth in millimetres that is nearest below."""
    generator = np.random.default_rng(seed)
    rows, columns = np.meshgrid(*((np.arange(length) + 0.5) / length for length in size), indexing="ij")
    red = np.round(40 + 110 * rows + generator.uniform(20, 60) * np.sin(3 * columns + generator.uniform(0, 6)) ** 2)
    image = np.dstack([red, 40 + 150 * columns, np.full(size, 40 + seed % 150)]).astype(np.uint8)
    return image, np.round(1000 / (generator.uniform(0.15, 0.2) * red / 64 + 0.1)).astype(np.uint16)


def write_frame(root, name, image, depth, captions=("A room.",), split="train"):
    for directory, values in ("rgb", image), ("depth", depth):
        (root / split / directory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(root / split / directory / name)
    edit_captions(root, lambda known: known.update({f"{split}/rgb/{name}": list(captions)}))


def write_dataset(root, size=SIZE):
    """Write 20 training and 4 test frames, with two captions each."""
    for split, count, first_seed in ("train", 20, 0), ("test", 4, 100):
        for i in range(count):
            captions = f"Room {first_seed + i}.", "A room."
            write_frame(root, f"{i:04d}.png", *generate_frame(first_seed + i, size), captions, split)
    return root


def get_frame_path(config, index, split="train", directory="rgb"):
    return config.root / split / directory / f"{index:04d}.png"


def read_png(path):
    with Image.open(path) as image:
        return np.array(image)


def edit_png(path, transform):
    Image.fromarray(transform(read_png(path))).save(path)


def edit_captions(root, edit):
    """`edit` modifies the dictionary from image path to captions in place."""
    path = root / "captions.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    captions = {row["image"]: row["captions"] for row in map(json.loads, lines)}
    edit(captions)
    path.write_text("".join(json.dumps({"image": name, "captions": texts}) + "\n" for name, texts in captions.items()))


def format_arguments(config):
    """Return the command line of a config with scalar options."""
    options = {name: value for name, value in asdict(config).items() if value not in (None, "") and value is not False}
    return [
        "extract",
        *(word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))),
    ]


def run_cli(*arguments, **keywords):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **keywords)


def count_new_rows(config, **overrides):
    """Run `extract`, and return the numbers of computed frames, views and captions."""
    result = extract(replace(config, **overrides))
    return result.new_frames, result.new_views, result.new_captions
