"""The paper's results, from published.csv, and the conditions under which they are comparable with a report's."""

import csv
from functools import cache
from pathlib import Path

from ..calibration.recipes import PAPER
from ..presets import PRESETS
from .document import Note, Table, TableBlock, TableRow, format_dataset_names
from .experiments import Study


@cache
def _load_published_values() -> dict[tuple[str, ...], dict[str, float]]:
    """Return metric values keyed by (table, preset, method, training data sets)."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        names, *rows = csv.reader(file)
    return {tuple(row[:4]): {k: float(v) for k, v in zip(names[4:], row[4:], strict=True) if v} for row in rows}


def add_published_values(table: Table, block: TableBlock, study: Study) -> None:
    """Set `Cell.paper` in the rows of `block` that match the paper's setup, and add notes that explain mismatches."""
    if table.key is None or not any(key[0] == table.key for key in _load_published_values()):
        return
    models, reasons, has_values = study.models, [], False
    if not (block_reason := _get_mismatch_reason(table, block, study)):
        for row in block.rows:
            values = _load_published_values().get(
                (table.key, str(models.preset), row.method, "+".join(row.training)), {}
            )
            if values and (reason := _get_training_mismatch_reason(row, study)):
                reasons.append(reason)
            elif values:
                has_values = True
                row.cells.update({name: cell._replace(paper=values.get(name)) for name, cell in row.cells.items()})
        if not has_values and not reasons:
            block_reason = "the paper trains on other data sets"
    if has_values:
        table.add_note(Note("The paper's values are in parentheses. It states no protocol or input size."))
    for reason in filter(None, [block_reason, *reasons]):
        qualifier = "some rows under " * has_values
        table.add_note(Note(f"The paper's values are omitted for {qualifier}{models.name}, because {reason}."))


def _get_mismatch_reason(table: Table, block: TableBlock, study: Study) -> str | None:
    models = study.models
    if not models.preset:
        return "the backbone is not one of extract's presets"
    if models.text.source != (text := PRESETS[models.preset].text_encoder):
        return f"the text encoder is not {text}"
    if not any(key[:2] == (table.key, models.preset) for key in _load_published_values()):
        return "the paper has this table for its other backbone only"
    if not block.standard:
        return f"the {block.images:,} {block.split} images are not the paper's"
    return None


def _get_training_mismatch_reason(row: TableRow, study: Study) -> str | None:
    for name in row.training:
        if (split := study.models.splits[name, "train"]).limited or not split.standard:
            return f"the training split of {format_dataset_names(name)} is not the standard one"
    if row.training and row.method != "global" and study.options.epochs not in (None, PAPER.epochs):
        return f"--epochs is {study.options.epochs}, and the paper's is {PAPER.epochs}"
    return None
