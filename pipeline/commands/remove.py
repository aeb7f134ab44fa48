"""depthcal remove"""

import click

from . import options


@click.command()
@click.option("--dataset", "datasets", multiple=True, metavar="NAME", help="A data set, under all models. Repeatable.")
@click.option("--heads", "heads_names", multiple=True, metavar="NAME", help="Heads in the cache. Repeatable.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@options.cache
def command(datasets: tuple[str, ...], heads_names: tuple[str, ...], yes: bool, cache: str) -> None:
    """Delete data sets or heads from the cache, by the names that `depthcal list` prints.

    The data set's own files, its manifests and its generated captions are not deleted.
    """
    from ..store import Cache
    from ..store.ground_truth import write_removal_records
    from ..store.management import find_dataset_files, find_heads_files, format_size

    if not (datasets or heads_names):
        raise click.UsageError("Set --dataset or --heads. `depthcal list` prints their names.")
    storage = Cache(cache).storage

    def find_files() -> dict[str, int]:
        files = find_dataset_files(storage, datasets) if datasets else {}
        for name in heads_names:
            files |= find_heads_files(storage, name)
        return files

    files = find_files()
    targets = ", ".join([*(f"the data set {name}" for name in datasets), *(f"the heads {h}" for h in heads_names)])
    if not yes:
        size = format_size(sum(files.values()))
        click.confirm(f"Delete {targets} from {storage.url} ({len(files):,} files, {size})?", abort=True)
        files = {path: size for path, size in find_files().items() if path in files}  # another run may have started
    keeps_heads = any(path.endswith("/heads.json") and path not in files for path in storage.list_file_sizes("heads"))
    for dataset in datasets if keeps_heads else ():
        write_removal_records(storage, dataset)
    storage.remove_files(files)
    click.echo(f"Deleted {targets}, which freed {format_size(sum(files.values()))}.")
    if datasets and keeps_heads:
        click.echo("Heads trained on a deleted data set are kept. To delete them, use --heads.")
