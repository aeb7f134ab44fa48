import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def list_server(tmp_path_factory):
    served_directory, requested_paths = tmp_path_factory.mktemp("served_directory"), []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            requested_paths.append(self.path)
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served_directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{server.server_port}", directory=served_directory, requested_paths=requested_paths
        )
        server.shutdown()


@pytest.fixture(autouse=True)
def mirror(list_server, monkeypatch, tmp_path_factory):
    """An empty mirror of the standard lists on loopback, so that no test here can reach the real one."""
    cache = tmp_path_factory.getbasetemp() / "lists"
    for file in (*list_server.directory.iterdir(), *cache.rglob("*.txt")):
        file.unlink()
    list_server.requested_paths.clear()
    monkeypatch.setenv("DEPTHCAL_LISTS_URL", list_server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.os_cache", lambda name: cache)
    return list_server
