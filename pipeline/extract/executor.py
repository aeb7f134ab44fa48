"""Run jobs on a `concurrent.futures.Executor`: a thread pool in this process, or a dask.distributed client."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import torch

from ..errors import DepthcalError
from ..utils.device import select_device
from .jobs import Job, JobResult, WorkerConfig
from .progress import ProgressTracker
from .worker import Worker

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 15
POLL_SECONDS = 5
"""The interval at which a run checks for workers that have joined the cluster."""


def count_concurrent_jobs(thread_count: int) -> int:
    """Return how many jobs one worker runs at once, so that its threads stay busy while some jobs are written."""
    return min(max(thread_count // 2, 2), 8)


@dataclass(frozen=True)
class JobRunner:
    executor: Executor
    run_job: Callable[..., JobResult]
    list_thread_counts: Callable[[], list[int]]
    """Returns the thread count of each worker that is connected."""
    in_process: bool
    """Whether `run_job` takes a progress callback after the job."""

    def run_jobs(self, jobs: Iterator[Job], tracker: ProgressTracker) -> None:
        """Few jobs are submitted in advance, so workers may join and leave, and memory does not grow with the run."""
        pending: set[Future[JobResult]] = set()
        callback = (tracker.add_rows,) if self.in_process else ()
        while True:
            thread_counts = self.list_thread_counts() or [1]
            free_slots = max(sum(map(count_concurrent_jobs, thread_counts)) - len(pending), 0)
            pending |= {self.executor.submit(partial(self.run_job, job, *callback)) for job in islice(jobs, free_slots)}
            if not pending:
                return
            finished, pending = wait(pending, POLL_SECONDS, FIRST_COMPLETED)
            for future in finished:
                tracker.add_result(result := future.result(), len(thread_counts))
                tracker.add_rows(0 if self.in_process else result.row_count)


@contextmanager
def open_runner(config: WorkerConfig, worker_count: int | None, scheduler: str | None) -> Iterator[JobRunner]:
    """Yield a runner on the cluster at `scheduler`, on `worker_count` local processes, or else in this process."""
    gpu_count = torch.cuda.device_count() if config.device in (None, "cuda") else 0
    if scheduler:
        with _connect_client(scheduler) as client, _open_cluster_runner(client, config, 0) as runner:
            yield runner
    elif worker_count or gpu_count > 1:
        select_device(config.device)  # refuse an invalid device before any process starts
        with (
            _start_local_cluster(worker_count or gpu_count) as client,
            _open_cluster_runner(client, config, gpu_count) as runner,
        ):
            yield runner
    else:
        thread_count = torch.get_num_threads()
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, thread_count)
            executor = stack.enter_context(ThreadPoolExecutor(count_concurrent_jobs(thread_count)))
            stack.callback((worker := Worker(config, thread_count)).close)
            yield JobRunner(executor, worker.run_job, lambda: [thread_count], in_process=True)


@contextmanager
def _open_cluster_runner(client: "Client", config: WorkerConfig, gpu_count: int) -> Iterator[JobRunner]:
    from distributed import KilledWorker

    if not client.nthreads():
        log.info("Waiting for the cluster's first worker.")
    run_job = partial(_run_on_dask_worker, config, gpu_count)
    try:
        yield JobRunner(client.get_executor(pure=False), run_job, lambda: [*client.nthreads().values()], False)
    except KilledWorker as error:
        raise DepthcalError(
            "Several workers were killed while running the same job, which usually means that they ran out of memory. "
            "Run the command again with fewer workers or more memory: finished work is kept."
        ) from error


def _connect_client(address: str) -> "Client":
    from distributed import Client

    try:
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DepthcalError(
            f"Cannot reach a dask scheduler at {address}. Check the address, which has the form tcp://HOST:8786."
        ) from error


@contextmanager
def _start_local_cluster(worker_count: int) -> Iterator["Client"]:
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        stack.callback(restore_environment, dict(os.environ))  # dask sets its workers' thread limits in this process
        cluster = LocalCluster(
            n_workers=worker_count,
            threads_per_worker=max(torch.get_num_threads() // worker_count, 1),
            memory_limit=0,  # weights cannot be spilled, so a worker near a limit would pause indefinitely
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],  # the client stops them on Ctrl-C
        )
        yield stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))


def restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


_worker_lock = threading.Lock()
_cached_worker: Worker | None = None


def _run_on_dask_worker(config: WorkerConfig, gpu_count: int, job: Job) -> JobResult:
    from distributed import get_worker

    global _cached_worker
    dask_worker = get_worker()
    if gpu_count:
        config = replace(config, device=f"cuda:{int(dask_worker.name) % gpu_count}")
    with _worker_lock:  # a process keeps its models between jobs
        if not _cached_worker or _cached_worker.config != config:
            _cached_worker = Worker(config, dask_worker.state.nthreads)
        worker = _cached_worker
    return worker.run_job(job, lambda row_count: None)
