"""Scores on one data set: per image, per group and overall."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ..kernels import COLUMNS, METRICS
from ..utils.io import write_atomically
from .formatting import GROUND_TRUTH_NOTE, METRIC_HEADERS, escape_name, format_columns, format_interval

FIELDS = (*COLUMNS, "alpha", "beta", "novelty")
USES_GROUND_TRUTH = ("median", "oracle")
"""Baselines that are fitted to each test image's ground truth, and so are not predictions."""
MAX_LOG_WIDTH = 700
"""Keeps `width` finite in float64."""
MAX_GROUP_ROWS = 12
"""With more groups than this, the table lists only the best and the worst."""

type Scores = dict[str, dict[str, float]]
"""Method name -> metric name -> value."""


@dataclass(frozen=True)
class EvaluationResult:
    dataset: str
    protocol: str
    standard: bool | None
    """Whether the frames are the data set's standard split; None if it has none."""
    zero_shot: bool
    heads: str
    """The path or URL of the first heads."""
    images: list[str]
    """The image paths of the scored frames."""
    frames: np.ndarray
    """The scored frames' indices in the cached split."""
    tables: dict[str, np.ndarray]
    """Method name -> (images, `FIELDS`). The first method is `heads`."""
    empty: list[str]
    """The image paths of frames with no valid pixel under the protocol, for which no metric is defined."""
    image_groups: list[str]
    """Each scored frame's group: its scene, sequence or camera."""

    def select_images(self, rows: Sequence[int] | np.ndarray) -> "EvaluationResult":
        """Return the result restricted to `images[row]` for each of `rows`."""
        return replace(
            self,
            images=[self.images[row] for row in rows],
            image_groups=[self.image_groups[row] for row in rows],
            frames=self.frames[rows],
            tables={method: table[rows] for method, table in self.tables.items()},
        )

    def get_column(self, method: str, field: str) -> np.ndarray:
        """Return one of `FIELDS` for every image."""
        return self.tables[method][:, FIELDS.index(field)]

    @property
    def methods(self) -> Scores:
        """Each method's metrics, averaged over images.

        Heads with prediction intervals also have `coverage` and `width`, and heads with out-of-distribution detection
        have `unlike`, the fraction of images with novelty above 1.
        """
        return self._summarize_methods(slice(None))

    @cached_property
    def group_rows(self) -> dict[str, list[int]]:
        """Group name -> indices into `images`, sorted by name."""
        rows = defaultdict(list)
        for row, group in enumerate(self.image_groups):
            rows[group].append(row)
        return dict(sorted(rows.items()))

    @cached_property
    def groups(self) -> dict[str, Scores]:
        """Group name -> `methods` over that group's images."""
        return {group: self._summarize_methods(rows) for group, rows in self.group_rows.items()}

    @property
    def group_mean(self) -> Scores:
        """The unweighted mean of `groups`, in which a small group counts as much as a large one."""
        groups = self.groups.values()
        return {
            method: {name: fmean(group[method][name] for group in groups) for name in scores}
            for method, scores in self.methods.items()
        }

    def iterate_images(self) -> Iterator[dict[str, Any]]:
        """Yield the first heads' calibration and metrics on each image."""
        table = next(iter(self.tables.values()))
        for image, group, row in zip(self.images, self.image_groups, table, strict=True):
            fields, scores = dict(zip(FIELDS, row.tolist(), strict=True)), _summarize_rows(row[None])
            record = {"image": image, "group": group, "valid_pixels": int(fields["valid_pixels"])}
            record |= {"alpha": fields["alpha"], "beta": fields["beta"], **scores}
            yield record | ({"unlike": bool(scores["unlike"])} if "unlike" in scores else {})

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Write the overall, per-group and per-image scores to `path`, atomically."""
        summary = {
            "dataset": self.dataset,
            "protocol": self.protocol,
            "standard_split": self.standard,
            "zero_shot": self.zero_shot,
            "heads": self.heads,
            "images": len(self.images),
            "no_valid_pixels": self.empty,
            "methods": self.methods,
            "uses_test_ground_truth": USES_GROUND_TRUTH,
            "group_mean": self.group_mean,
            "groups": {
                group: {"images": len(self.group_rows[group]), "methods": scores}
                for group, scores in self.groups.items()
            },
        }
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
            # The per-image records are streamed, one a line, so that memory does not grow with the split.
            file.write(json.dumps(summary, indent=1).removesuffix("\n}") + ',\n "per_image": [')
            file.writelines(f"{',' if i else ''}\n  {json.dumps(row)}" for i, row in enumerate(self.iterate_images()))
            file.write("\n ]\n}\n")

    def format_table(self) -> str:
        """Return the tables that `depthcal evaluate` prints: all metrics by method, then AbsRel by group."""
        methods = self.methods
        notes = ["zero-shot"] * self.zero_shot + ["not the standard split"] * (self.standard is False)
        title = ", ".join([f"{self.dataset}: {len(self.images):,} images", f"protocol {self.protocol}", *notes])
        rows = [[_label_method(name), *(f"{scores[key]:.4f}" for key in METRICS)] for name, scores in methods.items()]
        lines = [title, format_columns([["method", *map(METRIC_HEADERS.__getitem__, METRICS)], *rows])]
        lines.append(GROUND_TRUTH_NOTE)
        scores = next(iter(methods.values()))
        if "coverage" in scores:
            coverage, width = format_interval(scores)
            lines.append(f"The heads' 90% intervals: coverage {coverage}, width {width} (far bound / near bound).")
        if "unlike" in scores:
            lines.append(f"Out of distribution: {scores['unlike']:.0%} of images.")
        if 1 < len(self.group_rows) < len(self.images):
            lines += ["", "AbsRel by group, with the coverage and width of the heads' intervals", self._format_groups()]
        return "\n".join(lines)

    def _format_groups(self) -> str:
        first_method, groups = next(iter(self.tables)), self.groups

        def format_row(label: str, image_count: int, scores: Scores) -> list[str]:
            errors = (f"{method_scores['abs_rel']:.4f}" for method_scores in scores.values())
            return [escape_name(label), f"{image_count:,}", *errors, *format_interval(scores[first_method])]

        header = ["group", "images", *map(_label_method, self.tables), "coverage", "width"]
        names = sorted(groups, key=lambda name: groups[name][first_method]["abs_rel"])
        rows = [format_row(name, len(self.group_rows[name]), groups[name]) for name in names]
        if len(rows) > MAX_GROUP_ROWS:
            omitted = f"({len(rows) - 10:,} more: see --json)"
            rows[5:-5] = [[omitted, *[""] * (len(header) - 1)]]
        mean = format_row(f"mean of {len(groups):,} groups", len(self.images), self.group_mean)
        return format_columns([header, *rows, mean])

    def _summarize_methods(self, rows: slice | list[int]) -> Scores:
        return {method: _summarize_rows(table[rows]) for method, table in self.tables.items()}


def _label_method(method: str) -> str:
    return f"{method} *" if method in USES_GROUND_TRUTH else method


def _summarize_rows(table: np.ndarray) -> dict[str, float]:
    """Return the metrics of (images, `FIELDS`), averaged over images."""
    means = dict(zip(FIELDS, table.mean(0).tolist(), strict=True))
    scores = {name: means[name] for name in METRICS}
    if not math.isnan(means["coverage"]):
        scores |= {"coverage": means["coverage"], "width": math.exp(min(means["log_width"], MAX_LOG_WIDTH))}
    if not math.isnan(means["novelty"]):
        scores["unlike"] = float((table[:, FIELDS.index("novelty")] > 1).mean())
    return scores
