"""The metadata and sections of a report, with their explanatory text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from ..calibration.recipes import get_recipe
from ..store.index import describe_model
from . import figures, tables
from .document import Section, format_dataset_names
from .experiments import Study
from .groups import build_group_tables

_SPLIT_DESCRIPTIONS = {True: " The standard training split.", False: " Not the standard training split.", None: ""}


def build_sections(studies: Sequence[Study], datasets: Sequence[str]) -> Iterator[Section]:
    yield Section(
        "Results",
        "Each value is a mean over seeds ± their sample standard deviation, and the best prediction in a column is "
        "bold. Global is one scale and shift, fitted to the training frames and corrected for the focal length; "
        "zero-shot, it is the best such constant on the test frames. Image uses only the image, "
        "RSA only the caption, and Ours both. δk is the fraction of pixels within a factor of 1.25 to the power k.",
        list(tables.build_result_tables(studies, datasets)),
    )
    if group_tables := list(build_group_tables(studies)):
        yield Section(
            "Scores by group",
            "AbsRel for each group of test images: a scene, sequence or camera. Groups are sorted by the default "
            "recipe's AbsRel, highest first, and the best prediction in a row is bold. groups.csv has every metric of "
            "every group.",
            group_tables,
        )
    yield Section(
        "Ablations",
        "In Tables V to VII the heads are trained on the one data set that they are scored on.",
        [
            build_table(studies)
            for build_table in (
                tables.build_component_table,
                tables.build_caption_table,
                tables.build_supervision_table,
                tables.build_search_table,
            )
        ],
    )
    scored = [(study, dataset) for study in studies for dataset in study.results]
    yield Section(
        "Depth and error maps",
        "The middle frame of each third of the test list, chosen independently of its scores, with the heads of seed "
        "0. Errors are absolute. Grey pixels are not scored, and sparse ground truth is drawn as enlarged dots.",
        galleries=[figures.build_example_gallery(*pair) for pair in scored],
    )
    yield Section(
        "Training curves",
        "The mean over seeds, with a band from the minimum to the maximum. The default recipe uses a different "
        "loss, which is not plotted. The heads of the last epoch are scored.",
        galleries=[figures.build_curve_gallery(study) for study in studies if study.heads],
    )
    yield Section(
        "Envelopes against the oracle",
        "For Ours with seed 0, each bar is the envelope that a test image's caption allows, and its dot is what the "
        "image selects. A bar that crosses the dashed line contains the oracle. An oracle shift that is not positive "
        "is clamped, and appears at -13.8.",
        galleries=[figures.build_envelope_gallery(study) for study in studies if study.results],
    )
    yield Section(
        "Worst images",
        "The test images with the highest AbsRel for Ours with seed 0. If Linear Fit also has a high error, the "
        "cause is the backbone or the ground truth. images.csv lists every image.",
        galleries=[figures.build_worst_gallery(*pair) for pair in scored],
    )


def build_metadata(studies: Sequence[Study]) -> Iterator[tuple[str, str]]:
    options = studies[0].options
    paper = get_recipe("paper", options.depth_loss, options.epochs)
    pixels = "full maps" if paper.depth_loss == "exact" else "sketches"
    schedule = f"Epochs of the paper's recipes: {paper.epochs}, with the depth loss on {pixels}."
    yield "Training", f"Seeds: {options.seeds}. {schedule}"
    for study in studies:
        models = study.models
        datasets_by_backbone: dict[str, list[str]] = {}
        for dataset, backbone in models.backbones.items():
            datasets_by_backbone.setdefault(describe_model(backbone), []).append(format_dataset_names(dataset))
        yield (
            "Backbone",
            "; ".join(f"{backbone} for {', '.join(names)}" for backbone, names in datasets_by_backbone.items()),
        )
        yield "Text encoder", str(models.text)
        for dataset in study.single_datasets:
            training_set, split = study.heads[dataset,]["paper"][0].training_sets[0], models.splits[dataset, "train"]
            captions_per_image = split.get_caption_rows()[1][-1] / len(split)
            standard = False if split.limited else split.standard
            yield (
                format_dataset_names(dataset),
                f"{training_set.frames:,} training and {training_set.validation_frames:,} validation images. "
                f"Captions per image: {captions_per_image:.3g}.{_SPLIT_DESCRIPTIONS[standard]}",
            )
    with suppress(PackageNotFoundError):  # cli.py also runs from a checkout that is not installed
        yield "Generated by", f"depthcal {version('depthcal')}"
