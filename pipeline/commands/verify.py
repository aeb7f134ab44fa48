"""depthcal verify"""

import click

from . import console, options


@click.command()
@options.cache
def command(cache: str) -> None:
    """Check every file of the cache against its hash.

    Exits with 1 if anything is corrupt, missing or unfinished, and prints the command that repairs it.
    """
    from ..store import verify_cache

    with console.report_progress() as progress:
        result = verify_cache(cache, progress)
    if result.errors:
        raise click.ClickException("\n".join([f"Errors in the cache: {len(result.errors):,}.", *result.errors]))
    click.echo(
        f"The cache is valid. Splits: {result.split_count:,}; frames: {result.frame_count:,}; "
        f"shards: {result.shard_count:,}."
    )
