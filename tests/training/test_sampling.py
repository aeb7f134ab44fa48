"""Which frames, views and captions the members are trained on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from depthcal.calibration.recipes import DEFAULT, PAPER
from depthcal.train.sampling import EpochSampler, assign_folds, compute_frame_weights


def sample_epochs(examples, recipe, member_index=0, epoch_count=40):
    sampler, rng = EpochSampler(examples, recipe), np.random.default_rng(0)
    return np.concatenate([sampler.sample_epoch(rng, member_index) for _ in range(epoch_count)], 1)


def test_paper_recipe_visits_each_frame_once_per_epoch(dataset):
    assert sorted(sample_epochs(dataset.examples, PAPER, epoch_count=1)[0]) == dataset.examples.training.tolist()


def test_weights_balance_data_sets_and_their_groups(dataset):
    domain, group = torch.tensor([0] * 16 + [1] * 4), torch.tensor([0] * 16 + [1] * 3 + [2])
    examples = replace(dataset.examples, domain=domain, group=group, backbone=torch.zeros(2))
    weights = {balance: compute_frame_weights(examples, torch.arange(20), balance) for balance in (0, 0.5, 1)}
    assert weights[0].tolist() == pytest.approx([1 / 20] * 20)
    assert weights[0.5][:16].sum() == pytest.approx(4 / (4 + 2))
    assert weights[1].tolist() == pytest.approx([1 / 32] * 16 + [1 / 12] * 3 + [1 / 4])


def test_member_never_samples_its_fold_and_folds_hold_whole_groups(dataset):
    examples, folds = dataset.examples, assign_folds(dataset.examples, DEFAULT)
    for member_index in range(DEFAULT.members):
        held_out = examples.training[folds == member_index]
        frames = sample_epochs(examples, DEFAULT, member_index, 3)[0]
        assert set(frames) == set(examples.training.tolist()) - set(held_out.tolist()) and len(held_out)
        assert not set(examples.group[frames].tolist()) & set(examples.group[held_out].tolist())


def test_data_set_with_a_validation_split_has_no_folds(dataset):
    assert (assign_folds(replace(dataset.examples, cross_fit_domains=()), DEFAULT) == -1).all()


def test_views_are_sampled_at_their_rate_and_only_from_training_frames(dataset):
    count = len(dataset.examples.domain)
    offsets = torch.arange(0, 2 * count + 1, 2)
    examples = replace(dataset.examples, view_rows=torch.arange(count, 3 * count), view_offsets=offsets)
    rows = sample_epochs(examples, replace(PAPER, views=0.25))[0]
    assert (rows >= count).mean() == pytest.approx(0.25, abs=0.02)
    assert set((rows[rows >= count] - count) // 2) <= set(examples.training.tolist())


def test_caption_dropout_removes_and_swaps_captions_equally_often(dataset):
    examples = dataset.examples
    frames, captions = sample_epochs(examples, replace(PAPER, caption_dropout=0.6))
    is_missing = captions == len(examples.embeddings) - 1
    is_unchanged = (examples.caption_rows.view(-1, 3)[frames].numpy() == captions[:, None]).any(1)
    assert (is_missing.mean(), is_unchanged.mean()) == pytest.approx((0.3, 0.4), abs=0.02)
