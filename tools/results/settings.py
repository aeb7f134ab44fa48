"""Tables that compare recipes. The cross-validation uses no test frame."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from depthcal.calibration.model import Calibrator
from depthcal.calibration.recipes import DEFAULT, PAPER, Recipe
from depthcal.data import get_protocol
from depthcal.evaluate import score_split
from depthcal.kernels import metric_depth
from depthcal.presets import CLIP_RN50
from depthcal.train import Run, TrainingDataset, fit_heads, select_splits
from tools.starter.extraction import TEXT_ENCODER, TRAINING_DATASETS, extract_training_data

from .study import Study, average_by_group, print_table

ABLATIONS = {
    "the default recipe": {},
    "no views": {"views": 0.0},
    "no balancing of sources": {"balance": 0.0},
    "focal exponent 0.3": {"focal_exponent": 0.3},
    "focal exponent 1": {"focal_exponent": 1.0},
    "no language head": {"language": False, "envelope": False},
}
CROSS_VALIDATION_HEADER = ["cameras", "no focal", "their views", "NYUv2 validation", "its views"]


def load_training_data(study: Study, datasets: Sequence[str], text_encoder: str = TEXT_ENCODER) -> TrainingDataset:
    extract_training_data(study.data_directory, study.work_directory, text_encoder)
    return TrainingDataset(select_splits(study.cache, datasets, text_encoder=text_encoder), [DEFAULT], "cpu")


def train_models(study: Study, dataset: TrainingDataset, recipes: Mapping[str, Recipe]) -> dict[str, Calibrator]:
    """Train each recipe without the refit, so that every member has a fold that it has not seen."""
    runs = {Run(replace(recipe, refit=False)): name for name, recipe in recipes.items()}
    models = {heads.recipe_name: heads.model for heads in fit_heads(study.cache, dataset, runs)}
    return {name: models[name] for name in recipes}


def cross_validate_model(
    study: Study, dataset: TrainingDataset, model: Calibrator, has_caption: bool = True
) -> list[float]:
    """Return the held-out AbsRel for each column of `CROSS_VALIDATION_HEADER`."""
    sample = dataset.get_held_out_sample(DEFAULT)
    examples, predictions = sample.examples, sample.predict_held_out(model, has_caption)
    frames = examples.parent[sample.rows]
    groups = np.array([group for split in dataset.splits for group in split.groups])[frames]
    names = np.array([pair.train.entry.dataset for pair in dataset.sets])[examples.domain[frames]]
    max_depth = torch.tensor([80.0 if group in study.outdoor_sources else 20.0 for group in groups])[:, None]
    is_valid = sample.depth < max_depth
    with_focal, without_focal = (
        ((metric_depth(sample.y, *x.split(1, 1)).minimum(max_depth) / sample.depth - 1).abs() * is_valid).sum(1)
        / is_valid.sum(1)
        for x in (predictions.with_focal, predictions.without_focal)
    )
    is_frame, is_camera, is_nyu = (frames == sample.rows).numpy(), names == "cameras", names == "nyu"
    selections = (with_focal, is_frame), (without_focal, is_frame), (with_focal, ~is_frame)
    cameras = [
        average_by_group(errors[is_camera & mask].numpy(), groups[is_camera & mask]) for errors, mask in selections
    ]
    return [*cameras, *(float(with_focal[is_nyu & mask].mean()) for mask in (is_frame, ~is_frame))]


def print_ablation_table(study: Study) -> None:
    """The default recipe with one setting changed, by cross-validation over the training sources."""
    dataset = load_training_data(study, TRAINING_DATASETS)
    models = train_models(study, dataset, {name: replace(DEFAULT, **changes) for name, changes in ABLATIONS.items()})
    rows = [
        [name, *(f"{x:.3f}" for x in cross_validate_model(study, dataset, model))] for name, model in models.items()
    ]
    print_table(["recipe", *CROSS_VALIDATION_HEADER], rows)


def print_language_table(study: Study) -> None:
    """What captions gain on held-out training sources, with each text encoder."""
    rows = []
    for text_encoder in TEXT_ENCODER, CLIP_RN50:
        dataset = load_training_data(study, TRAINING_DATASETS, text_encoder)
        (model,) = train_models(study, dataset, {"default": DEFAULT}).values()
        with_caption, without_caption = (cross_validate_model(study, dataset, model, x)[0] for x in (True, False))
        rows.append(
            [text_encoder, f"{with_caption:.4f}", f"{without_caption:.4f}", f"{without_caption - with_caption:.4f}"]
        )
    print_table(["text encoder", "with captions", "without", "gain"], rows)


def print_recipe_table(study: Study) -> None:
    """The paper's recipe and the default, trained on NYUv2 and the street frames only."""
    dataset = load_training_data(study, ["nyu", "streets"])
    runs = {Run(DEFAULT): "default", Run(PAPER): "paper"}
    heads = dict(sorted((one.recipe_name, one) for one in fit_heads(study.cache, dataset, runs)))
    names, rows = ["global", "paper", "default", "oracle"], []
    for test_set in "nyu", "streets", "sunrgbd", "ddad":
        methods = score_split(heads, study.open_test_set(test_set), get_protocol(test_set)).methods
        rows.append([test_set, *(f"{methods[name]['abs_rel']:.3f}" for name in names)])
    print_table(["test set", *names], rows)
