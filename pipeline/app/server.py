"""Serve the page on the loopback interface."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from ..errors import DepthcalError
from ..predict import Predictor
from .page import ASSETS, Page

HOST = "127.0.0.1"
MAX_UPLOAD_SIZE = "200mb"


@contextmanager
def serve_app(predictor: Predictor, port: int | None = None) -> Iterator[str]:
    """Serve the page from a background thread and yield its URL. Uploads and outputs are deleted on exit.

    Args:
        predictor: The models that all visitors share.
        port: By default the first free port from 7860.
    """
    with tempfile.TemporaryDirectory(prefix="depthcal-app-") as directory:
        # Gradio's default directory is shared between users and is never emptied.
        os.environ["GRADIO_TEMP_DIR"] = directory
        blocks = Page(predictor, Path(directory)).blocks
        try:
            _, url, _ = blocks.launch(
                server_name=HOST,
                server_port=port,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                enable_monitoring=False,
                run_history=False,
                allowed_paths=[directory],
                footer_links=[],
                max_file_size=MAX_UPLOAD_SIZE,
                theme=gr.themes.Base(primary_hue="orange", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                css_paths=ASSETS / "page.css",
                # A page of another site must not reach this server through DNS rebinding.
                app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])]},
                prevent_thread_lock=True,
                quiet=True,
            )
        except OSError as error:
            raise DepthcalError(f"Cannot listen on {HOST}, port {port or 7860}. Set --port to a free port.") from error
        try:
            yield url
        finally:
            blocks.close(verbose=False)
            os.environ.pop("GRADIO_TEMP_DIR", None)
