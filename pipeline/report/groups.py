"""Scores for each group of test images: summary tables, and the rows of groups.csv."""

from collections.abc import Iterator, Sequence

from ..evaluate.result import USES_GROUND_TRUTH, Scores
from .document import Cell, Note, Table, TableRow, format_dataset_names
from .experiments import METHODS, DatasetNames, Study, list_run_names
from .tables import METHOD_NAMES, METRIC_HEADINGS, SYMBOLS_NOTE, create_test_block, mark_best_cells, summarize_seeds

MAX_TABLE_GROUPS = 20
"""With more groups, a table shows half this number from each end of the ranking."""
GROUP_COLUMNS = (
    *("models", "dataset", "protocol", "group", "images", "method", "trained_on", "uses_test_ground_truth", "seeds"),
    *(name for metric in METRIC_HEADINGS for name in (metric, f"{metric}_std")),
)
_PREDICTION_METHODS = ("global", *METHODS)
_TABLE_METHODS = (*_PREDICTION_METHODS, "oracle")


def build_group_tables(studies: Sequence[Study]) -> Iterator[Table]:
    """Yield one table for each model set and test data set that has at least two groups."""
    for study in studies:
        for dataset, result in study.results.items():
            if len(result.groups) > 1:
                yield _build_group_table(study, dataset)


def iterate_group_rows(studies: Sequence[Study]) -> Iterator[Sequence[object]]:
    """Yield the header of groups.csv, then one row per group and row of its data set's results table."""
    yield GROUP_COLUMNS
    for study in studies:
        for dataset, result in study.results.items():
            trainings = study.find_trainings(dataset)
            methods = [("global", trainings[0]), *((name, training) for training in trainings for name in METHODS)]
            methods += [(name, ()) for name in USES_GROUND_TRUTH]
            for group, scores in result.groups.items():
                group_fields = study.models.name, dataset, result.protocol, group, len(result.group_rows[group])
                for method, training in methods:
                    cells = [_summarize_metric(study, scores, method, training, metric) for metric in METRIC_HEADINGS]
                    method_fields = method, "+".join(training), method in USES_GROUND_TRUTH, cells[0].seeds
                    yield *group_fields, *method_fields, *(value for cell in cells for value in (cell.mean, cell.std))


def _build_group_table(study: Study, dataset: str) -> Table:
    result, training = study.results[dataset], study.find_trainings(dataset)[0]

    def build_row(name: str, image_count: int, scores: Scores, section: DatasetNames = training) -> TableRow:
        cells = {method: _summarize_metric(study, scores, method, training, "abs_rel") for method in _TABLE_METHODS}
        best_cells = mark_best_cells([cells[method] for method in _PREDICTION_METHODS], "abs_rel")
        cells.update(zip(_PREDICTION_METHODS, best_cells, strict=True))
        return TableRow(name, section, [name, f"{image_count:,}"], cells)

    rows = [build_row(group or "(no group)", len(result.group_rows[group]), s) for group, s in result.groups.items()]
    rows.sort(key=lambda row: -row.cells["default"].mean)
    win_count = sum(row.cells["default"].mean < row.cells["global"].mean for row in rows)
    title = f"{format_dataset_names(dataset)} by group, trained on {format_dataset_names(*training)}"
    table = Table(None, title, ["Group", "Images"], {method: METHOD_NAMES[method] for method in _TABLE_METHODS})
    table.add_note(Note(f"The default recipe has a lower AbsRel than Global in {win_count:,} of {len(rows):,} groups."))
    if len(rows) > MAX_TABLE_GROUPS:
        half = MAX_TABLE_GROUPS // 2
        table.add_note(
            Note(f"Only the {half} groups with the highest and the {half} with the lowest AbsRel are listed.")
        )
        rows = rows[:half] + rows[-half:]
    table.add_note(SYMBOLS_NOTE)
    # The writers draw a rule where `TableRow.training` changes, which separates the mean from the groups.
    mean_row = build_row("Unweighted mean of all groups", len(result.images), result.group_mean, ())
    table.blocks.append(create_test_block(study, result, [*rows, mean_row]))
    return table


def _summarize_metric(study: Study, scores: Scores, method: str, training: DatasetNames, metric: str) -> Cell:
    return summarize_seeds([scores[run][metric] for run in list_run_names(study, training, method)])
