"""The manual's links, commands and examples. The pages on the API and the cache are run by their packages' tests."""

import re
from dataclasses import replace
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from PIL import Image

import depthcal
from depthcal.calibration.recipes import DEFAULT, RECIPES
from depthcal.commands import COMMANDS, main
from depthcal.demo import pipeline as demo
from depthcal.demo.scenes import render_dataset, render_scene
from tests.data.bag_files import write_bag
from tests.documentation import ROOT, read_commands, run_examples
from tests.generated import generate_cache

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "pipeline/starter/README.md",
]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_command(arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_links_resolve():
    links = [
        (page.name, page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in list_anchors(link[1]))]
    assert len(links) > 50 and not broken


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme]


def test_commands_are_shown_with_existing_options():
    commands = [arguments for page in PAGES for arguments in read_commands(page)]
    assert {name for name, *_ in commands} <= set(COMMANDS) and len(commands) > 20
    for name, *words in commands:
        parameters = main.get_command(click.Context(main), name).params
        options = {option for parameter in parameters for option in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options, name


def test_kernels_example_runs():
    assert run_examples(ROOT / "docs/kernels.md")["loss"].item() == pytest.approx(0.625)


def test_training_example_sweeps_its_recipe():
    generate_cache("cache", 24)
    heads = run_examples(ROOT / "docs/training.md")["heads"]
    assert (heads.model.recipe.features, heads.model.recipe.width, len(heads.sweep)) == (("fusion", "hidden"), 64, 2)


@pytest.mark.integration
def test_frozen_model_examples_run():
    assert run_examples(ROOT / "docs/backbones.md")["output"].y.isfinite().all()
    assert run_examples(ROOT / "docs/captions.md")["embeddings"].shape == (2, 384)


@pytest.mark.integration
def test_custom_head_examples_run():
    render_dataset("rooms", "rooms", 9, 2, (64, 64))
    Image.fromarray(render_scene("rooms", 5, (64, 64)).pixels).save("photo.jpg")
    models = {"backbone": "starter", "text_encoder": "all-MiniLM-L6-v2", "input_size": 70}
    depthcal.extract_dataset(depthcal.ExtractConfig("rooms", "rooms", views=0, **models))
    variables = run_examples(ROOT / "docs/custom-heads.md")
    assert variables["prediction"].depth.shape == (64, 64) and variables["heads"].recipe_name == "custom"


@pytest.mark.integration
@pytest.mark.parametrize("page", ["README.md", "docs/own-camera.md"])
def test_commands_run_as_written(page):
    with write_bag(Path("run.bag")) as bag:
        bag.add_camera_info("/camera/color/camera_info", 0.8 * 64, (64, 64))
        for index in range(5):
            scene = render_scene("rooms", index, (64, 64))
            bag.add_image("/camera/color/image_raw", index, scene.pixels, "rgb8")
            bag.add_image("/camera/aligned_depth_to_color/image_raw", index, scene.depth, "32FC1")
    Image.fromarray(render_scene("rooms", 5).pixels).save("photo.jpg")
    for arguments in read_commands(ROOT / page):
        if arguments[0] != "app":
            run_command(arguments + ["--epochs", "1", "--seeds", "1"] * (arguments[0] == "report"))
    assert {"photo.npy", "photo.ply", "photo.json"} <= {path.name for path in Path("depth").iterdir()}
    assert len(list(Path("cache/heads").glob("adapted-*"))) == 1


@pytest.mark.integration
def test_demo_prints_its_tables_and_draws_its_picture(monkeypatch):
    monkeypatch.setattr(demo, "TRAIN_FRAMES", 16)
    monkeypatch.setattr(demo, "TEST_FRAMES", 6)
    monkeypatch.setitem(RECIPES, "default", replace(DEFAULT, max_epochs=100))
    output = run_command(["demo"])
    heads, constant = (re.findall(rf"^\s*{name} +(\d\S+)", output, re.MULTILINE) for name in ("heads", "global"))
    assert len(heads) == 2 and sum(map(float, heads)) < sum(map(float, constant))
    assert Image.open("demo/demo.png").size == Image.open(ROOT / "docs/demo.png").size
    assert [path.name for path in Path().iterdir()] == ["demo"]
