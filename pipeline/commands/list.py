"""depthcal list"""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from . import console, options

if TYPE_CHECKING:
    from ..store.filesystem import Storage


@click.command()
@options.cache
def command(cache: str) -> None:
    """List the data sets and heads in the cache, with their sizes."""
    from ..store import Cache
    from ..store.management import format_size

    storage = Cache(cache).storage
    file_sizes = storage.list_file_sizes("")
    click.echo(f"{storage.url} uses {format_size(sum(file_sizes.values()))}.\n")
    with console.report_progress():
        notes = [*_print_splits(storage, file_sizes), *_print_heads(storage, file_sizes)]
    notes += _describe_heads_collections(file_sizes)
    for note in notes:
        click.echo(note)


def _print_splits(storage: "Storage", file_sizes: dict[str, int]) -> list[str]:
    """Print a row for each split under each pair of models. Return the errors of those that cannot be opened."""
    from ..store.index import describe_model
    from ..store.management import format_size, measure_splits

    usages = measure_splits(storage, file_sizes)
    tables: dict[str, list[list[str]]] = {}
    for usage in usages:
        if not (entry := usage.entry):
            continue
        views = f"{usage.view_count:,} ({format_size(usage.view_byte_count)})" if usage.view_count else "0"
        tables.setdefault(f"Data sets under {describe_model(entry.backbone)} and {entry.text}:", []).append(
            [
                f"{entry.dataset}/{entry.split}",
                f"{usage.frame_count:,}",
                views,
                ", ".join(usage.feature_names),
                format_size(usage.byte_count),
                "unusable" if usage.error else "ok",
            ]
        )
    for title, rows in tables.items():
        console.print_table(title, ["split", "frames", "views", "extra features", "size", "status"], rows)
        click.echo()
    if not usages:
        click.echo("No data sets.")
    return [usage.error for usage in usages if usage.error]


def _print_heads(storage: "Storage", file_sizes: dict[str, int]) -> list[str]:
    """Print a row for each heads directory. Return the reasons for which some are not used by default."""
    from ..store.management import format_size

    entries, rows = [], []
    if storage.list_names("heads"):
        from ..heads import list_heads

        entries = list_heads(storage.url)
    if not entries:
        click.echo("No heads.")
        return []
    default_entry = next((entry for entry in entries if not entry.problem), None)
    for entry in entries:
        byte_count = sum(size for path, size in file_sizes.items() if path.startswith(f"heads/{entry.name}/"))
        rows.append(
            [
                entry.name,
                entry.recipe_name or "",
                ", ".join(entry.datasets),
                "" if entry.validation_abs_rel is None else f"{entry.validation_abs_rel:.3f}",
                f"{datetime.fromtimestamp(entry.created):%Y-%m-%d %H:%M}" if entry.created else "",
                format_size(byte_count),
                "skipped" if entry.problem else "default" if entry is default_entry else "ok",
            ]
        )
    console.print_table(
        "Heads:", ["name", "recipe", "data sets", "validation AbsRel", "created", "size", "status"], rows
    )
    return [f"{entry.name} is skipped: {entry.problem}" for entry in entries if entry.problem]


def _describe_heads_collections(file_sizes: dict[str, int]) -> list[str]:
    """Return a line with the size of each directory in `HEADS_COLLECTIONS` that has files."""
    from ..store.management import HEADS_COLLECTIONS, format_size

    return [
        f"heads/{name} holds {description} ({format_size(byte_count)}). `depthcal remove --heads {name}` deletes them."
        for name, description in HEADS_COLLECTIONS.items()
        if (byte_count := sum(size for path, size in file_sizes.items() if path.startswith(f"heads/{name}/")))
    ]
