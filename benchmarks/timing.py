"""Wall-clock timing and peak memory."""

import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CLI = Path(__file__).resolve().parents[1] / "cli.py"

type Work = Callable[[], object]


def time_call(work: Work, min_seconds: float = 0.02) -> float:
    """Return the seconds per call, repeating `work` for at least `min_seconds`. CUDA work must synchronize."""
    call_count, start = 0, time.perf_counter()
    while True:
        work()
        call_count += 1
        if (elapsed := time.perf_counter() - start) >= min_seconds:
            return elapsed / call_count


def time_alternately(*works: Work, repeats: int = 5, warm_up: bool = True) -> list[float]:
    """Return the median seconds per call of each of `works`. They alternate, so a change in load affects them all."""
    for work in works if warm_up else ():
        work()
    rounds = [[time_call(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def time_median(work: Work, repeats: int = 5) -> float:
    """Return the median seconds per call, after one warm-up call."""
    return time_alternately(work, repeats=repeats)[0]


def run_python(*arguments: object, cwd: Path, env: Mapping[str, str] | None = None) -> str:
    """Run a new interpreter and return its standard output. Raise `RuntimeError` with its errors if it fails."""
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{arguments} failed:\n{result.stderr}")
    return result.stdout


def time_command(*arguments: object, cwd: Path) -> float:
    """Return the seconds that `depthcal *arguments` takes in a new process."""
    return time_call(lambda: run_python(CLI, *arguments, cwd=cwd), min_seconds=0)


def measure_in_new_process(function: Callable[..., object], *arguments: object) -> tuple[float, float]:
    """Return the seconds that `function(*arguments)` takes after its imports, and the process's peak resident MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_call, function, *arguments).result()


def _measure_call(function: Callable[..., object], *arguments: object) -> tuple[float, float]:
    seconds = time_call(lambda: function(*arguments), min_seconds=0)
    # Unlike getrusage's maximum, VmHWM does not inherit the parent's peak.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(kibibytes) * 1024 / 1e6
