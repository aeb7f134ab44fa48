"""The model and the trainer against the paper's equations, written out here in plain torch."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import default_collate

from depthcal.calibration.domains import Domains
from depthcal.calibration.losses import TERM_NAMES, compute_objective
from depthcal.calibration.recipes import DEFAULT, PAPER, RECIPES
from depthcal.calibration.transforms import TRANSFORMS, clamp_oracle
from depthcal.store import Cache
from depthcal.train import TrainingDataset, load_dataset, select_splits, train_module
from depthcal.train.fused_trainer import FusedTrainer, Run
from depthcal.train.maps import StreamingPixelLoader


def create_trainer(dataset, *runs, pixel_loader=None):
    return FusedTrainer(
        dataset.examples,
        dataset.get_domains(runs[0].recipe),
        runs,
        pixel_loader or dataset.get_pixel_loader(runs[0].recipe),
    )


def train_to_completion(trainer):
    while trainer.epoch < trainer.epochs:
        trainer.run_epoch()
    return [model.network.state_dict() for model in trainer.export_models()]


def convert_to_sequential(mlps):
    layers = []
    for weight, bias in mlps.get_layer_tensors():
        linear = nn.Linear(*weight.shape[1:], dtype=torch.float64)
        linear.load_state_dict({"weight": weight[0].T, "bias": bias[0]})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def test_paper_recipe_matches_published_hyperparameters(dataset):
    network = create_trainer(dataset, Run(PAPER)).network
    shapes = {name: [tuple(w.shape[1:]) for w, _ in mlps.get_layer_tensors()] for name, mlps in network.mlps.items()}
    assert shapes == {
        "prior": [(32, 256), (256, 256), (256, 256), (256, 4)],
        "selector": [(40, 256), (256, 256), (256, 2)],
    }
    assert (PAPER.count_epochs(10), PAPER.batch, PAPER.max_radius, PAPER.depth_loss) == (50, 8, 3, "exact")
    assert [PAPER.compute_learning_rate(step, 101) for step in (0, 50, 100)] == pytest.approx([3e-5, 2e-5, 1e-5])


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "default"])
def test_epoch_matches_autograd_and_adamw_on_paper_equations(dataset, name):
    recipe = replace(RECIPES[name], epochs=1, first_rate=3e-4, last_rate=1e-4, weight_decay=0.5, max_radius=0.72)
    trainer, examples = create_trainer(dataset, Run(recipe, 3)), dataset.examples
    mlps = {name: convert_to_sequential(one) for name, one in trainer.network.mlps.items()}
    start = {name: x.clone() for name, x in trainer.network.state_dict().items()}
    optimizer = torch.optim.AdamW([p for one in mlps.values() for p in one.parameters()], 3e-4, weight_decay=0.5)
    batches = trainer.sample_epoch()[:, 0].split(8, 1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches) - 1, 1e-4)
    unit = examples.features["level"][examples.training].median().double()
    w_env, w_cal = 0.1 * (name not in ("no-oracle", "no-env")), 1.0 * (name not in ("no-oracle", "no-cal", "rsa"))
    loss_sum = 0.0
    for frames, captions in batches:
        mu, radius, delta = trainer.network.centre.double(), 1.0, 0.0
        if recipe.language:
            h = mlps["prior"](examples.embeddings[captions].double())
            mu = mu + h[:, :2]
            radius = softplus(h[:, 2:]).clamp(max=0.72) if recipe.envelope else 1.0
        if recipe.vision:
            delta = mlps["selector"](examples.features["pyramid"][frames].double())
            delta = delta.tanh() if recipe.language else delta
        theta = mu + radius * delta
        pair = theta.exp() if name == "rsa" else torch.stack([softplus(theta[:, 0]), theta[:, 1].sigmoid()], 1)
        loss = 0
        for i, frame in enumerate(frames.tolist()):
            y, depth, per_metre = dataset.maps.read_pixels(frame)
            y, truth = torch.tensor(y).double() / unit, torch.tensor(depth / per_metre)
            oracle = torch.tensor(np.polyfit(y, 1 / truth, 1).clip([1e-6, 0], [1000, 1]))
            loss = loss + (1 / (pair[i, 0] * y + pair[i, 1]).clamp(min=1e-6) - truth).abs().mean()
            loss = loss + w_cal * (pair[i] - oracle).abs().sum()
            if recipe.envelope:
                target = torch.stack([oracle[0].expm1().log(), oracle[1].logit(1e-6)])
                loss = loss + w_env * softplus((target - mu[i]).abs() - radius[i]).sum() + 0.01 * radius[i].sum()
        loss_sum += loss.item()
        optimizer.zero_grad()
        (loss / len(frames)).backward()
        optimizer.step()
        schedule.step()

    (actual,) = train_to_completion(trainer)
    for part, sequential in mlps.items():
        for index, linear in enumerate(sequential[::2]):
            for tensor_name, value in ("weight", linear.weight.T), ("bias", linear.bias):
                key = f"{part}.layers.{index}.{tensor_name}"
                expected = value.detach() - start[key][0]
                assert (actual[key][0] - start[key][0] - expected).norm() < 0.01 * expected.norm(), key
    assert trainer.histories[0][0]["loss"] == pytest.approx(loss_sum / len(examples.training), rel=1e-3)


@pytest.mark.parametrize("name", RECIPES)
def test_fused_step_matches_plain_trainer(trained, dataset, name):
    recipe = replace(RECIPES[name], members=1, epochs=1, min_steps=0, batch=16, first_rate=3e-4, last_rate=3e-4)
    trainer = create_trainer(dataset, Run(recipe))
    trainer.network.centre += 0.01  # otherwise the median frame lies on the kink of an absolute value
    (model,) = trainer.export_models()
    initial = {key: x.clone() for key, x in model.network.state_dict().items()}
    items = load_dataset("own", cache=trained.path, pixels=recipe.depth_loss)
    batches = [
        default_collate([items[frame] for frame in frames]) | {"text": dataset.examples.embeddings[captions].float()}
        for frames, captions in trainer.sample_epoch()[:, 0].split(recipe.batch, 1)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=recipe.weight_decay)
    (plain,) = train_module(model, batches, compute_objective, optimizer)

    (fused_state,) = train_to_completion(trainer)
    for key, parameter in model.network.named_parameters():
        assert (fused_state[key] - parameter).norm() < 0.01 * (parameter - initial[key]).norm(), key
    for term in "loss", *TERM_NAMES:
        assert trainer.histories[0][0][term] == pytest.approx(plain[term], rel=1e-3), term


def test_oracle_clamps_are_alpha_1000_and_beta_0_to_1():
    clamped = clamp_oracle(torch.tensor([[5e3, 2.0], [30.0, 0.5], [-1.0, -1.0]]))
    torch.testing.assert_close(clamped, torch.tensor([[1e3, 1], [30, 0.5], [1e-6, 0]]), rtol=1e-6, atol=0)


def test_epoch_samples_each_training_frame_once_with_one_of_its_captions(dataset):
    trainer, examples, chosen = create_trainer(dataset, Run(PAPER)), dataset.examples, set()
    for trainer.epoch in range(3):
        frames, captions = trainer.sample_epoch()[:, 0]
        assert sorted(frames.tolist()) == examples.training.tolist()
        for frame, caption in zip(frames.tolist(), captions.tolist(), strict=True):
            rows = examples.caption_rows[examples.caption_offsets[frame] : examples.caption_offsets[frame + 1]]
            chosen.add((frame, rows.tolist().index(caption)))
    assert {index for _, index in chosen} == {0, 1, 2}
    assert len(chosen) > 1.5 * len(frames)


def test_run_is_independent_of_grouping_streaming_and_thread_count(dataset):
    run = Run(replace(PAPER, epochs=2), 1)
    (alone,) = train_to_completion(create_trainer(dataset, run))
    other, grouped = train_to_completion(
        create_trainer(dataset, Run(replace(run.recipe, lambda_cal=0.0, first_rate=1e-3), 2), run)
    )
    (streamed,) = train_to_completion(
        create_trainer(dataset, run, pixel_loader=StreamingPixelLoader(dataset.maps, dataset.device))
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        (rethreaded,) = train_to_completion(create_trainer(dataset, run))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(grouped, alone, rtol=0, atol=1e-5)
    for same in streamed, rethreaded:
        torch.testing.assert_close(same, alone, rtol=0, atol=0)
    assert not torch.allclose(other["selector.layers.0.weight"], alone["selector.layers.0.weight"])


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("recipe", [PAPER, DEFAULT])
def test_cuda_graph_matches_cpu_training(trained, dataset, recipe):
    run, on_gpu = (
        Run(replace(recipe, epochs=6, min_steps=0)),
        TrainingDataset(select_splits(Cache(trained.path)), [recipe], "cuda"),
    )
    trainers = create_trainer(dataset, run), create_trainer(on_gpu, run)
    for trainer in trainers:
        train_to_completion(trainer)
    assert len(trainers[1].fused_step.graph_step.graphs) == 2
    for cpu, gpu in zip(*(trainer.histories[0] for trainer in trainers), strict=True):
        assert gpu == pytest.approx(cpu, rel=0.03)


@pytest.mark.parametrize("name", TRANSFORMS)
@given(st.floats(-6, 6), st.floats(-3, 3))
def test_inverse_transform_recovers_theta(name, first, second):
    theta = torch.tensor([first, second], dtype=torch.float64)
    torch.testing.assert_close(
        TRANSFORMS[name].unconstrain(TRANSFORMS[name].constrain(theta)), theta, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("name", TRANSFORMS)
@given(st.floats(-1e9, 1e9), st.floats(-1e9, 1e9))
def test_any_oracle_has_a_finite_target(name, alpha, beta):
    assert TRANSFORMS[name].unconstrain(torch.tensor([alpha, beta], dtype=torch.float64)).isfinite().all()


@pytest.mark.parametrize("recipe", [PAPER, DEFAULT])
def test_theta_is_bounded_by_envelope(dataset, recipe):
    torch.manual_seed(0)
    theta, mu, radius = create_trainer(dataset, Run(recipe)).network.compute_theta(
        5 * torch.randn(99, 4), 50 * torch.randn(99, 2)
    )
    assert ((theta - mu).abs() <= radius + 1e-5).all()
    assert radius.min() > 0 and radius.max() == recipe.max_radius


@pytest.mark.parametrize("recipe", [PAPER, DEFAULT])
def test_training_is_invariant_to_scale_of_y(trained, dataset, recipe):
    scaled, examples = TrainingDataset(select_splits(Cache(trained.path)), [recipe], "cpu"), dataset.examples
    scaled.examples.sketches.y.mul_(1000)
    scaled.examples.features["level"].mul_(1000)
    scaled.examples.oracle[:, 0] /= 1000
    scores = []
    for one in dataset, scaled:
        train_to_completion(
            trainer := create_trainer(one, Run(replace(recipe, depth_loss="sketch", epochs=3, min_steps=0)))
        )
        scores.append(trainer.histories[0][-1]["validation_abs_rel"])
    assert examples.sketches.y.max() < 100 < scaled.examples.sketches.y.max()
    assert scores[1] == pytest.approx(scores[0], rel=0.01)


def test_nearest_domain_uses_camera_then_pooled_feature_distance():
    domains = Domains(2, 4)
    domains.mean[1], domains.inverse_std[1] = 2.0, 20.0
    domains.focal[:] = torch.tensor([1.1, 1.9])
    embedding = torch.tensor([0.2, 1.7, 1.7, 0.2])[:, None].expand(-1, 4)
    assert domains.find_nearest(embedding, torch.tensor([math.nan, math.nan, 1.5, 1.9]), 0).tolist() == [0, 1, 1, 1]
