"""Recipe validation, overrides, and selection among candidates."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from depthcal import DepthcalError
from depthcal.calibration.overrides import expand_grid, parse_overrides
from depthcal.calibration.recipes import DEFAULT, PAPER, Recipe
from depthcal.commands import main
from depthcal.heads import Heads, list_heads
from depthcal.train import TrainConfig, train_heads
from tests.generated import generate_cache


@pytest.mark.parametrize("name", [field.name for field in fields(Recipe)])
def test_every_field_refuses_invalid_values(name):
    for value in "skech", -1, float("nan"), float("inf"), (), [1]:
        with pytest.raises(DepthcalError, match=f"^{name} must be"):
            replace(DEFAULT, **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": "nyu"}, "datasets must be a list"),
        ({"backbones": "starter"}, "backbones must be a list"),
        ({"depth_loss": "skech"}, "one of exact, sketch"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"recipe": None}, "no recipe None"),
        ({"lr": 0}, "lr must be a finite number, above 0"),
        ({"lr": []}, "is empty"),
        ({"lr": 0.1, "overrides": {"first_rate": 0.1}}, "only one"),
        ({"epochs": 1, "overrides": {"epochs": 2}}, "Give it once"),
        ({"overrides": {"widht": 8}}, "no field 'widht'.*width"),
        ({"overrides": {"width": 8.5}}, "an integer"),
        ({"overrides": {"batch": True}}, "an integer"),
        ({"overrides": {"refit": 1}}, "true or false"),
        ({"overrides": {"features": "hidden"}}, "tuple of distinct names"),
        ({"overrides": {"language": False, "vision": False}}, "no input"),
        ({"overrides": {"width": [*range(1, 99)], "batch": [*range(1, 99)]}}, "the limit is 256"),
    ],
)
def test_config_refuses_invalid_values(options, message):
    with pytest.raises(DepthcalError, match=message):
        TrainConfig(**options)


def test_arguments_parse_to_cartesian_product():
    arguments = ["lr=3e-4, 3e-3", "features=fusion+hidden,pyramid", "refit=True", "decay-steps=none", "width=8,8"]
    grid = expand_grid(PAPER, parse_overrides(arguments))
    assert [(recipe.first_rate, recipe.features) for recipe in grid] == [
        (rate, features) for rate in (3e-4, 3e-3) for features in (("fusion", "hidden"), ("pyramid",))
    ]
    for recipe in grid:
        assert (recipe.refit, recipe.decay_steps, recipe.width) == (True, None, 8)
        assert recipe.last_rate == pytest.approx(recipe.first_rate / 3)
    with pytest.raises(DepthcalError, match="FIELD=VALUE"):
        parse_overrides(["width"])


def test_recipe_object_trains_and_round_trips(cache):
    recipe = replace(DEFAULT, features=["fusion"], width=np.int64(8), language=False, epochs=1, min_steps=0)
    heads = Heads.load(train_heads(TrainConfig(cache, recipe=recipe)).name)
    assert heads.model.recipe == recipe and not heads.needs_caption
    assert heads.model.network.selector.layers[0].weight.shape == (4, 16, 8)


def test_command_saves_only_best_candidate(cache):
    arguments = ["train-heads", "--cache", cache, "--lr", "1e-7,3e-3", "--epochs", "3", "--set", "width=16"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0 and "1e-07" in result.stdout and "envelope_loss" in result.stdout
    newest, _ = list_heads(cache)
    heads = Heads.load(newest.url)
    assert [candidate["overrides"]["lr"] for candidate in heads.sweep] == [3e-3, 1e-7]
    assert heads.sweep[0]["validation_abs_rel"] < heads.sweep[1]["validation_abs_rel"]
    expected = train_heads(TrainConfig(cache, epochs=3, lr=3e-3, overrides={"width": 16}))
    torch.testing.assert_close(heads.model.state_dict(), expected.model.state_dict())


def test_diverged_candidate_is_not_selected(cache):
    heads = train_heads(TrainConfig(cache, epochs=2, lr=[1e30, 1e-3], overrides={"width": 8}))
    assert heads.model.recipe.first_rate == 1e-3 and heads.sweep[1]["validation_abs_rel"] is None


def test_candidates_need_validation_frames(tmp_path):
    generate_cache(tmp_path, 1)
    with pytest.raises(DepthcalError, match="needs validation frames"):
        train_heads(TrainConfig(tmp_path, lr=[1e-3, 1e-2]))
