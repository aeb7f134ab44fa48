"""The galleries of a report. Predictions are those of seed 0, trained on the test data set if it has such heads."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..data.protocols import get_protocol
from ..utils.concurrency import map_in_threads
from .charts import compute_envelopes, draw_curves, draw_envelopes
from .depth_panels import draw_frame
from .document import FigureImage, Gallery, format_dataset_names
from .experiments import Study, format_run_name

FRAMES_PER_GALLERY = 3
_FIGURE_NUMBERS = {"nyu": "Figure 2. ", "kitti": "Figure 3. "}
_COMPARED_METHODS = {"paper": "Ours", "rsa": "RSA"}


def select_example_indices(count: int) -> list[int]:
    """Return the middle index of each of `FRAMES_PER_GALLERY` equal parts of `range(count)`."""
    return sorted({(2 * part + 1) * count // (2 * FRAMES_PER_GALLERY) for part in range(FRAMES_PER_GALLERY)})


def build_example_gallery(study: Study, dataset: str) -> Gallery:
    rows = select_example_indices(len(study.results[dataset].images))
    return Gallery(
        _FIGURE_NUMBERS.get(dataset, "") + _format_title(study, dataset), list(_draw_frames(study, dataset, rows))
    )


def build_worst_gallery(study: Study, dataset: str) -> Gallery:
    errors = study.results[dataset].get_column(format_run_name(study.find_trainings(dataset)[0], "paper"), "abs_rel")
    rows = np.argsort(-errors, kind="stable")[:FRAMES_PER_GALLERY].tolist()
    return Gallery(_format_title(study, dataset), list(_draw_frames(study, dataset, rows)))


def build_curve_gallery(study: Study) -> Gallery:
    figures = [
        FigureImage(draw_curves(heads), "png", f"Trained on {format_dataset_names(*training)}.")
        for training, heads in study.heads.items()
    ]
    return Gallery(study.models.name, figures, half_width=True)


def build_envelope_gallery(study: Study) -> Gallery:
    figures = []
    for dataset, result in study.results.items():
        training = study.find_trainings(dataset)[0]
        envelopes = compute_envelopes(study.heads[training]["paper"][0], study.models.splits[dataset, "test"], result)
        (scale, shift), radii = envelopes.oracle_coverage, envelopes.radius.mean(0)
        text = (
            f"On {format_dataset_names(dataset)}, trained on {format_dataset_names(*training)}. "
            f"The envelope contains the oracle's scale in {scale:.0%} of the images and its shift in {shift:.0%}, "
            f"with mean radii of {radii[0]:.2f} and {radii[1]:.2f}."
        )
        figures.append(FigureImage(draw_envelopes(envelopes), "png", text))
    return Gallery(study.models.name, figures, half_width=True)


def _format_title(study: Study, dataset: str) -> str:
    training = format_dataset_names(*study.find_trainings(dataset)[0])
    return f"{format_dataset_names(dataset)}, trained on {training}, under {study.models.name}"


def _draw_frames(study: Study, dataset: str, rows: Sequence[int]) -> Iterator[FigureImage]:
    result, split = study.results[dataset], study.models.splits[dataset, "test"]
    runs = {
        name: format_run_name(study.find_trainings(dataset)[0], method) for method, name in _COMPARED_METHODS.items()
    }

    def draw_row(row: int) -> FigureImage:
        calibrations = {
            name: (result.get_column(run, "alpha")[row], result.get_column(run, "beta")[row])
            for name, run in runs.items()
        }
        errors = (f"{name} {result.get_column(run, 'abs_rel')[row]:.3f}" for name, run in runs.items())
        oracle, frame = result.get_column("oracle", "abs_rel")[row], int(result.frames[row])
        text = f"AbsRel on {result.images[row]}: {', '.join(errors)}, Linear Fit {oracle:.3f}."
        return FigureImage(
            draw_frame(split, frame, get_protocol(dataset), calibrations), "jpeg", text, split.read_captions(frame)[0]
        )

    return map_in_threads(draw_row, rows)
