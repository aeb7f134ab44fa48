"""The Gradio components of the page and their event handlers."""

from pathlib import Path
from typing import Any

import gradio as gr

from ..errors import DepthcalError
from ..predict import Predictor
from . import views
from .session import Session

ASSETS = Path(__file__).with_name("assets")
_HOUR = 3600
_EXPIRED_MESSAGE = views.render_message("The server no longer has this photo. Upload it again.", is_error=True)

Updates = dict[Any, Any]
"""New values by component."""


class Page:
    """The page for `predictor`. Each browser tab has its own `Session`, and writes under `output_directory`."""

    def __init__(self, predictor: Predictor, output_directory: Path) -> None:
        self.predictor, self.output_directory = predictor, output_directory
        with gr.Blocks(title="depthcal", analytics_enabled=False, delete_cache=(_HOUR, 24 * _HOUR)) as self.blocks:
            self._create_components()
            self._connect_events()

    def _create_components(self) -> None:
        self.session = gr.State(None, delete_callback=lambda session: session and session.delete_outputs())
        gr.HTML("<h1>depthcal</h1><p>Distances and lengths from one photo. It stays on this computer.</p>")
        with gr.Row():
            self.upload = gr.File(label="Photo", elem_id="upload", height=130, scale=3)
            with gr.Column(scale=2), gr.Accordion("Camera and caption", open=False):
                self.focal = gr.Textbox("", label="Focal length in pixels", placeholder="From EXIF, or else estimated")
                self.caption = gr.Textbox("", label="Caption", placeholder="Optional description of the scene")
                self.predict_button = gr.Button("Predict again")
        self.error = gr.HTML(elem_id="error")
        with gr.Column(elem_id="result"):
            self.measurement = gr.HTML(elem_id="measurement")
            self.images = gr.HTML(
                "",
                html_template='<div class="views">${value}${markers}</div>',
                js_on_load=(ASSETS / "images.js").read_text(encoding="utf-8"),
                apply_default_css=False,
                elem_id="images",
                markers="",
            )
            with gr.Row():
                with gr.Column():
                    self.length = gr.Textbox("", label="Known length between the two points, in metres")
                    with gr.Row():
                        self.correct_button = gr.Button("Correct the scale", variant="primary", min_width=140)
                        self.reset_button = gr.Button("Reset the scale", min_width=140)
                    self.details = gr.HTML(elem_id="details")
                    self.downloads = gr.File(label="Downloads", elem_id="downloads", interactive=False)
                self.cloud = gr.HTML(
                    html_template='<canvas width="720" height="540" tabindex="0" aria-label="Point cloud"></canvas>'
                    "<p>Drag or use the arrow keys to turn the point cloud. Scroll to zoom after a click.</p>",
                    js_on_load=(ASSETS / "cloud.js").read_text(encoding="utf-8"),
                    elem_id="cloud",
                    min_width=320,
                    scale=1,
                )

    def _connect_events(self) -> None:
        outputs = [self.session, self.error, self.images, self.cloud, self.measurement, self.details, self.downloads]
        # One queue for all: the models are shared, and a session's outputs must be written in order.
        options: dict[str, Any] = {"concurrency_id": "all", "trigger_mode": "always_last", "api_visibility": "private"}
        predict_triggers = [self.upload.change, self.predict_button.click, self.focal.submit, self.caption.submit]
        for triggers, handler, inputs in (
            (predict_triggers, self.predict_photo, [self.upload, self.focal, self.caption]),
            ([self.correct_button.click, self.length.submit], self.correct_scale, [self.length]),
            ([self.reset_button.click], self.reset_scale, []),
        ):
            progress_target = self.upload if handler == self.predict_photo else self.details
            event = gr.on(
                triggers, handler, [self.session, *inputs], outputs, show_progress_on=progress_target, **options
            )
            event.then(self.write_downloads, self.session, outputs, show_progress_on=self.downloads, **options)
        self.images.select(
            self.select_point,
            self.session,
            [self.images, self.measurement],
            api_visibility="private",
            queue=False,
            trigger_mode="multiple",
            show_progress="hidden",
        )

    def predict_photo(self, session: Session | None, path: str | None, focal: str, caption: str) -> Updates:
        """Replace the session with one for the upload at `path`, or with none if it was removed or is invalid."""
        if session:
            session.delete_outputs()
        cleared: Updates = {self.session: None, self.error: "", self.images: ""}
        if not path:
            return cleared
        try:
            prediction = self.predictor(path, caption.strip() or None, focal=_parse_number(focal, "The focal length"))
        except DepthcalError as error:
            return cleared | {
                self.error: views.render_message(str(error).replace(path, Path(path).name), is_error=True)
            }
        session = Session(Path(path).name, prediction, prediction)
        return self._render_session(session) | {self.cloud: views.encode_cloud(prediction)}

    def select_point(self, session: Session | None, event: gr.EventData) -> Updates:
        """Measure at a click. This handler does not wait in the queue."""
        if session is None:
            return {self.measurement: _EXPIRED_MESSAGE}
        try:
            session.select_point(event.x, event.y)
        except DepthcalError as error:
            return {self.measurement: views.render_message(str(error), is_error=True)}
        markers = gr.update(markers=views.render_markers(session))
        return {self.images: markers, self.measurement: views.render_measurement(session)}

    def correct_scale(self, session: Session | None, length: str) -> Updates:
        """Apply the known `length` in metres to the selected points."""
        if session is None:
            return {self.measurement: _EXPIRED_MESSAGE}
        try:
            session.apply_known_length(_parse_number(length, "The known length"))
        except DepthcalError as error:
            return {self.measurement: views.render_message(str(error), is_error=True)}
        return self._render_session(session)

    def reset_scale(self, session: Session | None) -> Updates:
        """Return to the predicted scale."""
        if session is None:
            return {self.measurement: _EXPIRED_MESSAGE}
        session.reset_scale()
        return self._render_session(session)

    def write_downloads(self, session: Session | None) -> Updates:
        """Offer the output files. This is a separate event, so that the prediction is shown before they are written."""
        try:
            paths = session.write_outputs(self.output_directory) if session else []
        except (DepthcalError, OSError) as error:
            return {self.error: views.render_message(f"The downloads could not be written: {error}", is_error=True)}
        return {self.downloads: [str(path) for path in paths] or None}

    def _render_session(self, session: Session) -> Updates:
        return {
            self.session: session,
            self.error: "",
            self.images: gr.update(
                value=views.render_images(session.prediction), markers=views.render_markers(session)
            ),
            self.measurement: views.render_measurement(session),
            self.details: views.render_details(session),
            self.downloads: None,
        }


def _parse_number(text: str, subject: str) -> float | None:
    """Return the number in `text`, which may have a decimal comma, or None if `text` is blank."""
    try:
        return float(text.replace(",", ".")) if text.strip() else None
    except ValueError:
        raise DepthcalError(f"{subject} must be a number without a unit; got {text!r}.") from None
