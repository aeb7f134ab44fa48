"""Tables I to VII, and the search for lambda_r."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from ..data.protocols import get_protocol
from ..evaluate import EvaluationResult, predict_calibrations
from ..evaluate.result import USES_GROUND_TRUTH
from ..heads import Heads
from ..store import CachedSplit
from .document import Cell, Note, Table, TableBlock, TableRow, format_dataset_names
from .experiments import METHODS, PAPER_TRAINING, DatasetNames, Study, list_run_names
from .published import add_published_values

TABLE_NUMBERS = {"nyu": "I", "kitti": "II", "sunrgbd": "III", "ddad": "IV"}
METHOD_NAMES = {
    "global": "Global",
    "image": "Image",
    "rsa": "RSA",
    "paper": "Ours",
    "default": "Default recipe ‡",
    "median": "Median †",
    "oracle": "Linear Fit †",
}
METRIC_HEADINGS = {
    "delta1": "δ1 ↑",
    "delta2": "δ2 ↑",
    "delta3": "δ3 ↑",
    "abs_rel": "AbsRel ↓",
    "log10": "log10 ↓",
    "rmse_log": "RMSE log ↓",
    "rmse": "RMSE (m) ↓",
}
_ABLATION_METRICS = {name: METRIC_HEADINGS[name] for name in ("delta1", "abs_rel", "rmse")}
SYMBOLS_NOTE = Note(
    "† Uses each test image's ground truth: a reference, not a prediction. ‡ depthcal's recipe, not the paper's."
)


def build_result_tables(studies: Sequence[Study], datasets: Sequence[str]) -> Iterator[Table]:
    """Yield Tables I to IV, unless all data sets are custom, and a table of the same form for each custom data set."""
    names = {*datasets, *(name for study in studies for name in study.models.backbones)}
    numbered = () if names.isdisjoint(TABLE_NUMBERS) else TABLE_NUMBERS
    for dataset in [*numbered, *sorted(names - TABLE_NUMBERS.keys())]:
        number, trained = TABLE_NUMBERS.get(dataset), any(dataset in study.single_datasets for study in studies)
        is_zero_shot = not trained and (number in ("III", "IV") or any(dataset in study.results for study in studies))
        title = f"Table {number}. " * bool(number) + "Zero-shot on " * is_zero_shot + format_dataset_names(dataset)
        table = Table(number or f"own:{dataset}", title, ["Method", "Trained on"], METRIC_HEADINGS)
        for study in studies:
            _add_results(table, study, dataset)
            is_required = dataset in datasets if datasets else dataset in PAPER_TRAINING
            if is_required and dataset not in study.single_datasets:
                table.add_note(study.models.describe_missing_split(dataset, "train"))
        yield table


def _add_results(table: Table, study: Study, dataset: str) -> None:
    models = study.models
    if (dataset, "test") not in models.splits:
        return table.add_note(models.describe_missing_split(dataset, "test"))
    if not (result := study.results.get(dataset)):
        backbone = f"{models.backbones[dataset]}, the backbone of {format_dataset_names(dataset)}"
        return table.add_note(Note(f"No heads of {models.name} were trained with {backbone}."))
    block = _build_results_block(study, result)
    table.blocks.append(block)
    table.add_note(SYMBOLS_NOTE)
    if len({models.backbones[name].fingerprint for name in study.find_trainings(dataset)[0]}) > 1:
        table.add_note(Note("Global is fitted to the training set whose backbone and input size this test set shares."))
    if result.empty:
        table.add_note(
            Note(f"Frames with no valid pixel, which are not scored: {len(result.empty)}, such as {result.empty[0]}.")
        )
    add_published_values(table, block, study)
    if dataset == "sunrgbd":
        protocol = get_protocol(dataset, "no-nyu")
        if (
            0
            < len(kept := [i for i, image in enumerate(result.images) if protocol.includes_image(image)])
            < block.images
        ):
            subset = replace(result.select_images(kept), protocol=protocol.name, standard=False)
            table.blocks.append(_build_results_block(study, subset))
            table.add_note(Note(f"Protocol no-nyu excludes SUN RGB-D's frames from NYUv2: {block.images - len(kept)}."))


def _build_results_block(study: Study, result: EvaluationResult) -> TableBlock:
    def build_row(method: str, training: DatasetNames) -> TableRow:
        zero_shot = ", zero-shot" * bool(training and result.dataset not in training and not result.zero_shot)
        return _build_metric_row(
            study,
            result,
            method,
            training,
            [METHOD_NAMES[method], format_dataset_names(*training) + zero_shot],
            METRIC_HEADINGS,
        )

    trainings = study.find_trainings(result.dataset)
    rows = [
        build_row("global", trainings[0]),
        *(build_row(method, training) for training in trainings for method in METHODS),
    ]
    rows += [build_row(method, ()) for method in USES_GROUND_TRUTH]
    return create_test_block(study, result, _mark_best_rows(rows))


def build_component_table(studies: Sequence[Study]) -> Table:
    rows = {
        "image": ["no", "yes", "no"],
        "prior-only": ["yes", "no", "no"],
        "no-envelope": ["yes", "yes", "no"],
        "paper": ["yes", "yes", "yes"],
    }
    table = Table("V", "Table V. Components", ["Prior (μ)", "Vision (δ)", "Envelope (r)"], _ABLATION_METRICS)
    return _add_ablation_blocks(table, rows, studies)


def build_supervision_table(studies: Sequence[Study]) -> Table:
    rows = {
        "no-oracle": ["Without the oracle", "yes", "no", "no"],
        "no-cal": ["Without L_cal", "yes", "yes", "no"],
        "no-env": ["Without L_env", "yes", "no", "yes"],
        "paper": ["Ours", "yes", "yes", "yes"],
    }
    table = Table("VII", "Table VII. Supervision", ["Variant", "L_depth", "L_env", "L_cal"], _ABLATION_METRICS)
    return _add_ablation_blocks(table, rows, studies)


def _add_ablation_blocks(table: Table, variants: Mapping[str, Sequence[str]], studies: Sequence[Study]) -> Table:
    for study, dataset in _iterate_ablation_datasets(table, studies):
        result = study.results[dataset]
        rows = [
            _build_metric_row(study, result, name, (dataset,), labels, table.columns)
            for name, labels in variants.items()
        ]
        table.blocks.append(block := create_test_block(study, result, _mark_best_rows(rows)))
        add_published_values(table, block, study)
    return table


def _iterate_ablation_datasets(table: Table, studies: Sequence[Study]) -> Iterator[tuple[Study, str]]:
    for study in studies:
        if study.ablation_dataset:
            yield study, study.ablation_dataset
        else:
            table.add_note(
                study.models.describe_missing_split(
                    *((study.single_datasets[0], "test") if study.single_datasets else ("nyu", "train"))
                )
            )


def build_caption_table(studies: Sequence[Study]) -> Table:
    columns = {
        "log_alpha": "log α, mean",  # noqa: RUF001
        "log_alpha_std": "log α, std",  # noqa: RUF001
        "log_beta": "log β, mean",
        "log_beta_std": "log β, std",
    }
    table = Table("VI", "Table VI. One image, different captions", ["Method"], columns, digits=4)
    for study, dataset in _iterate_ablation_datasets(table, studies):
        splits = (study.models.splits.get((dataset, name)) for name in ("test", "val"))
        split = next((split for split in splits if split and np.diff(split.get_caption_rows()[1]).max() > 1), None)
        if not split or split.entry.split != "test":
            test = study.models.splits[dataset, "test"]
            arguments = ["--dataset", dataset, "--root", str(test.root), "--split", "test", "--test-count", "15"]
            text = f"The test images of {format_dataset_names(dataset)} have one caption each"
            text += ", so its validation images are used" * bool(split)
            text += ". Pass several per image to extract --captions, or extract again after"
            table.add_note(Note(text, shlex.join(["depthcal", "caption", *arguments])))
        if not split:
            continue
        counts, rows = np.diff(split.get_caption_rows()[1]), []
        multiple_counts, methods = counts[counts > 1], ("image", "rsa", "paper")
        heads = [seed_heads for method in methods for seed_heads in study.heads[dataset,][method]]
        for method, seeds in zip(
            methods, np.split(compute_caption_statistics(heads, split), len(methods)), strict=True
        ):
            rows.append(
                TableRow(
                    method,
                    (dataset,),
                    [METHOD_NAMES[method]],
                    dict(zip(columns, map(summarize_seeds, seeds.T), strict=True)),
                )
            )
        standard = split.standard and not split.limited and len(multiple_counts) == len(split)
        table.blocks.append(
            block := TableBlock(study.models.name, dataset, split.entry.split, len(multiple_counts), "", standard, rows)
        )
        table.add_note(
            Note(
                f"Mean and sample standard deviation over an image's captions "
                f"({multiple_counts.mean():.3g} on average), averaged over images. "
                "The scale applies to the backbone's raw output. "
                "The paper names no backbone or data set for this table."
            )
        )
        add_published_values(table, block, study)
    return table


def compute_caption_statistics(heads: Sequence[Heads], split: CachedSplit) -> np.ndarray:
    """Return (heads, 4): the mean and standard deviation of log alpha, then of log beta, over an image's captions.

    The values are averaged over the images that have more than one caption.
    """
    images = []
    for part in split.iterate_parts(256):
        fits = predict_calibrations(heads, part, every_caption=True)
        logs = np.log(np.array([[fit.alpha.numpy(), fit.beta.numpy()] for fit in fits], np.float64))
        image_logs = np.split(logs, part.get_caption_rows()[1][1:-1], axis=2)
        images += [np.stack([x.mean(2), x.std(2, ddof=1)], 2) for x in image_logs if x.shape[2] > 1]
    return np.mean(images, 0).reshape(len(heads), 4)


def build_search_table(studies: Sequence[Study]) -> Table:
    labels = ["λ_r", "Trained on"]
    table = Table("lambda_r", "The search for λ_r", labels, {"abs_rel": "Validation AbsRel ↓"}, digits=4)
    for study in studies:
        if study.lambda_scores:
            rows = [
                TableRow(
                    f"lambda_r={value}",
                    study.joint_datasets,
                    [str(value), format_dataset_names(*study.joint_datasets)],
                    {"abs_rel": summarize_seeds(scores)},
                )
                for value, scores in study.lambda_scores.items()
            ]
            frames = sum(
                training_set.validation_frames
                for training_set in study.heads[study.joint_datasets]["paper"][0].training_sets
            )
            block = TableBlock(
                study.models.name,
                format_dataset_names(*study.joint_datasets),
                "validation",
                frames,
                "",
                None,
                _mark_best_rows(rows),
            )
            table.blocks.append(block)
            table.add_note(Note("Scored on the sketches of up to 512 validation images. No test image is used."))
        if study.single_datasets:
            reason = "" if study.lambda_scores else ", because there are too few frames for validation"
            table.add_note(
                Note(f"The paper's recipe and its variants use {study.lambda_r} under {study.models.name}{reason}.")
            )
    return table


def _build_metric_row(
    study: Study,
    result: EvaluationResult,
    method: str,
    training: DatasetNames,
    labels: Sequence[str],
    columns: Mapping[str, str],
) -> TableRow:
    runs = list_run_names(study, training, method)
    cells = {name: summarize_seeds([result.get_column(run, name).mean() for run in runs]) for name in columns}
    return TableRow(method, training, labels, cells, method in USES_GROUND_TRUTH)


def create_test_block(study: Study, result: EvaluationResult, rows: list[TableRow]) -> TableBlock:
    """Return a block of `rows` whose heading describes the test frames of `result`."""
    return TableBlock(
        study.models.name, result.dataset, "test", len(result.images), result.protocol, result.standard, rows
    )


def summarize_seeds(seeds: Sequence[float]) -> Cell:
    """Return the mean and sample standard deviation of one value per seed."""
    mean = fmean(seeds)
    std = math.sqrt(sum((value - mean) ** 2 for value in seeds) / (len(seeds) - 1)) if len(seeds) > 1 else None
    return Cell(mean, std, len(seeds))


def mark_best_cells(cells: Sequence[Cell], metric: str) -> list[Cell]:
    """Return `cells` with `best` set on those that have the best mean of `metric`."""
    best = (max if metric.startswith("delta") else min)(cell.mean for cell in cells)
    return [cell._replace(best=cell.mean == best) for cell in cells]


def _mark_best_rows(rows: list[TableRow]) -> list[TableRow]:
    """Mark the best cell of each column, among the rows that do not use ground truth."""
    predictions = [row for row in rows if not row.uses_ground_truth]
    for metric in predictions[0].cells:
        best_cells = mark_best_cells([row.cells[metric] for row in predictions], metric)
        for row, cell in zip(predictions, best_cells, strict=True):
            row.cells[metric] = cell
    return rows
