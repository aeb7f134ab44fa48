"""Run each topic in a new process, update the results file, and regenerate the tables of docs/speed.md."""

import sys
import time
from pathlib import Path

import click

from . import results
from .runner import run_topic
from .topics import CPU_TOPICS, CUDA_TOPICS, LONG_TOPICS


@click.command()
@click.argument("topics", nargs=-1, type=click.Choice([*CPU_TOPICS, *CUDA_TOPICS, *LONG_TOPICS]))
@click.option("--cuda", is_flag=True, help="With no TOPICS, run the GPU topics instead of the CPU topics.")
@click.option("--smoke", is_flag=True, help="Check that the topics run, on tiny inputs. Nothing is written.")
@click.option("--results", "results_path", type=Path, help="Write to this CSV file, and leave the docs unchanged.")
@click.option("--merge", type=click.Path(exists=True, path_type=Path), help="Add this file's results. Run nothing.")
def main(topics: tuple[str, ...], cuda: bool, smoke: bool, results_path: Path | None, merge: Path | None) -> None:
    """Time TOPICS, or the default topics. The exit status is 1 if a topic fails or a row misses its requirement."""
    path, failed = results_path or results.RESULTS_PATH, False
    if merge:
        results.update_records(path, results.read_records(merge))
    for topic in () if merge else topics or (CUDA_TOPICS if cuda else CPU_TOPICS):
        records, start = [], time.perf_counter()
        try:
            for record in run_topic(topic, smoke):
                click.echo(f"{topic}: {record['work']}: {record['seconds']} s", err=True)
                records.append(record)
        except ChildProcessError as error:
            click.echo(error, err=True)
            failed = True
        if records:
            title = f"{topic} took {time.perf_counter() - start:.0f} s on {records[0]['hardware']}"
            click.echo(f"\n{title}\n\n{results.format_table(records)}\n")
        if not smoke:
            results.update_records(path, records)
            failed |= any(record["status"] == "missed" for record in records)
    if not smoke and not results_path:
        page = results.SPEED_PAGE.read_text(encoding="utf-8")
        results.SPEED_PAGE.write_text(results.render_page(page, results.read_records(path)), encoding="utf-8")
    sys.exit(failed)


if __name__ == "__main__":
    main()
