"""Run one topic in a new process, so that topics share no imports, thread pools or memory."""

import datetime
import importlib
import multiprocessing
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from . import results
from .measurement import Context, Measurement
from .topics import CUDA_TOPICS


def send_records(topic: str, context: Context, pipe: Connection) -> None:
    from . import hardware

    machine = {
        "hardware": hardware.describe_hardware(context.device),
        "limits": hardware.describe_limits(context.device),
        "versions": hardware.describe_versions(context.device),
        "date": datetime.date.today().isoformat(),
    }
    try:
        for measurement in importlib.import_module(f"benchmarks.topics.{topic}").measure_topic(context):
            pipe.send(results.create_record(topic, measurement, machine))
    except Exception as error:
        failure = Measurement(f"the rest of `{topic}`", passed=False, note=f"failed with {type(error).__name__}")
        pipe.send(results.create_record(topic, failure, machine))
        raise


def run_topic(topic: str, smoke: bool) -> Iterator[results.Record]:
    """Yield the topic's records. Raise `ChildProcessError` after them if its process fails."""
    spawn = multiprocessing.get_context("spawn")
    receiver, sender = spawn.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix=f"depthcal-{topic}-") as directory:
        context = Context(Path(directory), "cuda" if topic in CUDA_TOPICS else "cpu", smoke)
        process = spawn.Process(target=send_records, args=(topic, context, sender))
        process.start()
        sender.close()
        try:
            while True:
                yield receiver.recv()
        except EOFError:
            process.join()
    if process.exitcode:
        raise ChildProcessError(f"{topic} failed with exit status {process.exitcode}.")
