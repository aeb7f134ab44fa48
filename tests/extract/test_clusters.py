"""dask.distributed and S3, with real processes and servers that the tests start on loopback."""

import json
import logging
import os
import signal
import socket
import uuid
from dataclasses import replace

import numpy as np
import psutil
import pytest
import s3fs
from distributed import Client, LocalCluster
from moto.server import ThreadedMotoServer

from depthcal.errors import DepthcalError
from depthcal.extract import executor, extract
from depthcal.store import Cache, CacheCorruptionError, verify_cache
from tests.extract.helpers import run_cli
from tests.extract.stubs import install_stubs
from tests.store.helpers import assert_cache_equal, read_cache

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(use_listings_cache=False)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(scope="module")
def client(s3):
    """A scheduler with two worker processes, which inherit the S3 endpoint."""
    before = dict(os.environ)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, silence_logs=logging.CRITICAL, **loopback) as c,
        Client(c, set_as_default=False) as client,
    ):
        executor.restore_environment(before)
        client.register_worker_callbacks(lambda: install_stubs())  # also on a worker that is restarted
        yield client


def test_a_cache_on_s3_is_written_checked_and_repaired(s3, bucket, config, expected):
    config = replace(config, cache=f"{bucket}/some/cache/")
    assert extract(config).new_frames == 24
    assert_cache_equal(config.cache, expected)
    assert extract(config).new_frames == 0
    first, second = s3.glob(f"{bucket}/some/cache/maps/*/*/*/y/c.0.0.0")[:2]
    lost_count = sum(json.loads(s3.cat(path.replace("c.0.0.0", "zarr.json")))["shape"][0] for path in (first, second))
    s3.pipe(first, b"")
    with pytest.raises(CacheCorruptionError, match=f"{first} is corrupt"):
        read_cache(config.cache)
    s3.rm(second)
    assert len(verify_cache(config.cache).errors) == 2
    assert extract(config).new_frames == lost_count
    assert not verify_cache(config.cache).errors


def test_a_cache_copied_to_s3_works(s3, bucket, reference, expected):
    s3.put(f"{reference.cache}/", bucket, recursive=True)
    assert_cache_equal(bucket, expected)


def test_every_stage_runs_on_s3(s3, bucket, reference):
    s3.put(f"{reference.cache}/", bucket, recursive=True)
    for command in ["train-heads", "--epochs", "1"], ["evaluate"], ["verify"]:
        result = run_cli(*command, "--cache", bucket)
        assert result.exit_code == 0, result.output
    assert s3.glob(f"{bucket}/heads/*/*.safetensors")


def test_a_missing_or_foreign_bucket_is_refused(s3, bucket, config):
    s3.pipe(f"{bucket}/holiday.jpg", b"data")
    with pytest.raises(DepthcalError, match="not a depthcal cache"):
        extract(replace(config, cache=bucket))
    with pytest.raises(DepthcalError, match=r"Cannot write .*bucket does not exist"):
        extract(replace(config, cache=f"{bucket}x/cache"))
    with pytest.raises(DepthcalError, match="no cache at"):
        Cache(f"{bucket}/cache")


def test_two_workers_of_a_scheduler_write_to_s3(client, bucket, config, expected):
    extract(replace(config, cache=f"{bucket}/cache", scheduler=client.scheduler.address))
    assert_cache_equal(f"{bucket}/cache", expected)
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_the_jobs_of_a_killed_worker_run_again(client, config, expected):
    def kill_at_first_shard():
        from depthcal.store.filesystem import Storage

        def write(self, path, data, write=Storage.write):
            write(self, path, data)
            if "/y/c" in path:
                os.kill(os.getpid(), signal.SIGKILL)

        Storage.write = write

    killed_address = min(client.nthreads())
    client.run(kill_at_first_shard, workers=[killed_address])
    extract(replace(config, scheduler=client.scheduler.address))
    assert killed_address not in client.nthreads()
    assert_cache_equal(config.cache, expected)
    assert not verify_cache(config.cache).errors


def test_an_unreadable_frame_on_a_worker_is_listed(client, config):
    (config.root / "train/rgb/0009.png").write_bytes(b"no image")
    with pytest.raises(DepthcalError, match=r"(?s)0009\.png.*1 of 24"):
        extract(replace(config, scheduler=client.scheduler.address))


def test_local_workers_listen_on_loopback_only_and_exit(model_config, tmp_path, monkeypatch):
    config = replace(model_config, cache=tmp_path / "cache", manifests=tmp_path, workers=2)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    parent, hosts, started = psutil.Process(), set(), set()
    earlier = set(parent.children(recursive=True))

    def record_sockets(label, done, total):
        started.update(set(parent.children(recursive=True)) - earlier)
        sockets = [connection for process in (parent, *started) for connection in process.net_connections()]
        hosts.update(connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN)

    extract(config, record_sockets)
    assert hosts == {"127.0.0.1"} and "MKL_NUM_THREADS" not in os.environ
    alive = [process for process in started if process.is_running() and "spawn_main" in str(process.cmdline())]
    assert len(started) >= 2 and not alive
    actual = read_cache(config.cache)
    for name, values in read_cache(model_config.cache).items():
        for array in "y", "depth", "sketches":
            np.testing.assert_allclose(actual[name][array], values[array], rtol=2e-3)
        np.testing.assert_allclose(actual[name]["embeddings"], values["embeddings"], atol=1e-3)


def test_an_unreachable_scheduler_is_reported(config, monkeypatch):
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(DepthcalError, match="Cannot reach a dask scheduler"):
            extract(replace(config, scheduler=f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"))
    assert not (config.cache / "splits").exists()
