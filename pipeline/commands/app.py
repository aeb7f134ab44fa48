"""`depthcal app`."""

import os
import signal
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import click

from ..errors import DepthcalError
from ..utils.extras import format_install_command
from . import console, options
from .predict import add_model_options


@click.command("app")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: the first free port from 7860]")
@add_model_options
@options.precision
@options.device
def command(port: int | None, **settings: Any) -> None:
    """Measure distances and lengths in photos, in a local web page."""
    if not find_spec("gradio"):
        raise DepthcalError(f"The page needs the `app` extra. Run `{format_install_command('app')}`.")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with console.report_progress():
        from ..app.server import serve_app
        from ..predict import ModelConfig

        predictor = ModelConfig(**settings).load()
        predictor.check_command_support("app")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that uploads are deleted on either signal
        with serve_app(predictor, port) as url, suppress(KeyboardInterrupt):
            click.echo(f"Open {url} in a browser. Press Ctrl+C to stop.")
            threading.Event().wait()
