"""The `report` stage: run the experiments on a cache and write every output format."""

import logging
import os
import shlex
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..calibration.recipes import get_recipe
from ..errors import DepthcalError
from ..store import Cache
from ..utils.device import select_device
from ..utils.progress import Progress, ignore_progress
from .document import Document
from .experiments import RunOptions, Study, format_run_name, plan_study, run_study
from .groups import GROUP_COLUMNS, iterate_group_rows
from .model_sets import find_model_sets
from .sections import build_metadata, build_sections
from .writers import write_csv, write_document

log = logging.getLogger(__name__)

IMAGE_COLUMNS = "models", "dataset", "trained_on", "image", "caption", "paper", "rsa", "default", "oracle"


@dataclass(frozen=True)
class ReportConfig:
    """Options of `depthcal report`."""

    out: str | os.PathLike[str]
    cache: str | os.PathLike[str] = "cache"
    datasets: Sequence[str] = ()
    """Trained on separately and jointly. By default each cached data set separately, and NYUv2 with KITTI."""
    seeds: int = 3
    depth_loss: str | None = None
    """Either "exact" or "sketch". None keeps each recipe's setting."""
    epochs: int | None = None
    backbones: Sequence[str] = ()
    text_encoder: str | None = None
    """Together with `backbones`, restricts the report to some of the cache's frozen models."""
    device: str | None = None
    """The torch device for training and scoring; by default CUDA if it is available."""


def write_report(config: ReportConfig, progress: Progress = ignore_progress) -> Path:
    """Train the heads that the cache lacks, score all heads, write every format and return the HTML page's path."""
    if config.seeds < 1:
        raise DepthcalError(f"--seeds must be at least 1; got {config.seeds}.")
    for name, value in {"datasets": config.datasets, "backbones": config.backbones}.items():
        if isinstance(value, str):
            raise DepthcalError(f"`{name}` must be a sequence of names, such as [{value!r}]; got a string.")
    get_recipe("paper", config.depth_loss, config.epochs)  # validates the options
    select_device(config.device)
    output_directory = Path(config.out).expanduser()
    _check_output_conflicts(output_directory)
    cache, options = Cache(config.cache), RunOptions(config.seeds, config.depth_loss, config.epochs, config.device)
    model_sets = find_model_sets(cache, config.backbones, config.text_encoder)
    studies = [plan_study(models, config.datasets, options) for models in model_sets]
    if not any(study.single_datasets for study in studies):
        name = next(iter(config.datasets), "NAME")
        command = shlex.join(["depthcal", "extract", "--dataset", name, "--split", "train", "--cache", cache.url])
        available = ", ".join(sorted({entry.dataset for entry in cache.list_entries() if entry.split == "train"}))
        qualifier = f"of {name}, only of {available}" if available and config.datasets else "to report on"
        raise DepthcalError(f"The cache has no training split {qualifier}. Create one with `{command}`.")
    output_directory.mkdir(parents=True, exist_ok=True)
    for study in studies:
        log.info("Under %s:", study.models.name)
        run_study(study, progress)
    document = Document(list(build_metadata(studies)), list(build_sections(studies, config.datasets)))
    write_csv(output_directory / "images.csv", _iterate_image_rows(studies))
    write_csv(output_directory / "groups.csv", iterate_group_rows(studies))
    write_document(document, output_directory)
    for note in dict.fromkeys(note for table in document.tables for note in table.notes if note.command):
        log.info("%s `%s`.", *note)
    return output_directory / "report.html"


def _check_output_conflicts(directory: Path) -> None:
    """Raise `DepthcalError` if a report would overwrite a file that no earlier report wrote."""
    if directory.is_file():
        raise DepthcalError(f"{directory} is a file. Set --out to a directory.")
    patterns = [] if _has_csv_header(directory / "groups.csv", GROUP_COLUMNS) else ["groups.csv"]
    if not _has_csv_header(directory / "images.csv", IMAGE_COLUMNS):  # written first, so it identifies a report
        patterns += ["images.csv", "tables.csv", "report.html", "report.md", "report.tex", "figures/[0-9][0-9][0-9].*"]
    if conflicts := [path for pattern in patterns for path in directory.glob(pattern)]:
        raise DepthcalError(
            f"{conflicts[0]} is not from an earlier report and would be overwritten. "
            "Move it or set --out to another directory."
        )


def _has_csv_header(path: Path, columns: Sequence[str]) -> bool:
    return path.is_file() and path.read_bytes().removeprefix(BOM_UTF8).startswith(",".join(columns).encode())


def _iterate_image_rows(studies: Sequence[Study]) -> Iterator[Sequence[object]]:
    """Yield the header of images.csv, then each test image with its AbsRel for the heads that the figures show."""
    yield IMAGE_COLUMNS
    for study in studies:
        for dataset, result in study.results.items():
            split, training = study.models.splits[dataset, "test"], study.find_trainings(dataset)[0]
            methods = [*(format_run_name(training, name) for name in ("paper", "rsa", "default")), "oracle"]
            errors = [result.get_column(method, "abs_rel").tolist() for method in methods]
            for image, frame, *scores in zip(result.images, result.frames, *errors, strict=True):
                yield study.models.name, dataset, "+".join(training), image, split.read_captions(frame)[0], *scores
