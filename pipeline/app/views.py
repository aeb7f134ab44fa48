"""HTML fragments of the page. Text that comes from a visitor or from a file is escaped here."""

import base64
import io
import math
from html import escape

import numpy as np
from PIL import Image

from ..predict import Measurement, Prediction, point_cloud
from ..visualization import colorize_depth, compute_colour_range
from .session import Session

DISPLAY_SIDE = 1280
DISPLAY_POINTS = 100_000
_LEGEND_TICKS = 5


def render_images(prediction: Prediction) -> str:
    """Return the photo, the depth map and its legend."""
    photo = Image.fromarray(prediction.image)
    photo.thumbnail((DISPLAY_SIDE, DISPLAY_SIDE))
    depth = prediction.trusted_depth(DISPLAY_SIDE)
    near, far = compute_colour_range(depth)
    colour_bar = colorize_depth(np.geomspace(near, far, 256)[None], near, far)
    ticks = "".join(f"<span>{format_metres(metres)}</span>" for metres in np.geomspace(near, far, _LEGEND_TICKS))
    style = _format_aspect_style(prediction)
    return (
        f'<img class="view photo" {style} alt="Photo" draggable="false" src="{_encode_image(photo)}">'
        f'<img class="view depth" {style} alt="Depth map" draggable="false" '
        f'src="{_encode_image(colorize_depth(depth, near, far))}">'
        f'<div class="legend"><img alt="Colour scale" src="{_encode_image(colour_bar)}"><div>{ticks}</div></div>'
    )


def render_markers(session: Session) -> str:
    """Return overlays with the selected points, for the photo and for the depth map."""
    height, width = session.prediction.relative.shape
    positions = [(f"{(column + 0.5) / width:.3%}", f"{(row + 0.5) / height:.3%}") for column, row in session.points]
    shapes = "".join(f'<circle cx="{x}" cy="{y}" r="5"></circle>' for x, y in positions)
    if len(positions) == 2:
        (x1, y1), (x2, y2) = positions
        shapes = f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"></line>{shapes}'
    style = _format_aspect_style(session.prediction)
    return "".join(f'<svg class="view {view}" {style}>{shapes}</svg>' for view in ("photo", "depth"))


def render_measurement(session: Session) -> str:
    """Return the distance to one selected point, or the length between two."""
    prediction, points = session.prediction, session.points
    if not points:
        return render_message(
            "Click one point for its distance from the camera, and a second for the length between them."
        )
    if len(points) == 1:
        return _format_measurement("Distance", prediction.measure_distance(points[0]))
    if any(known[:4] == (*points[0], *points[1]) for known in session.known_lengths):
        return f"<p>Length <strong>{format_metres(prediction.measure_length(*points).metres)}</strong> as entered</p>"
    return _format_measurement("Length", prediction.measure_length(*points))


def render_details(session: Session) -> str:
    """Return where the focal length and the scale came from, and any warnings."""
    prediction, camera = session.prediction, session.prediction.camera
    long_side = max(extent.stop - extent.start for extent in prediction.content_slices)
    field_of_view = math.degrees(2 * math.atan(long_side / (2 * camera.fx)))
    notes = [f"Focal length: {camera.fy:.0f} px, a {field_of_view:.0f}° field of view ({camera.detail})."]
    if camera.source == "guess":
        notes[0] += " The file has no usable EXIF focal length."
    elif not prediction.focal_used:
        notes[0] += " These heads do not use it for the depth."
    if session.known_lengths:
        notes.append(f"Scale: multiplied by {session.original.alpha / prediction.alpha:.3g} to match the known length.")
    elif prediction.unfamiliar:
        notes.append("This photo is unlike the training data. Correct its scale with a known length.")
    if prediction.out_of_range.any():
        notes.append("Grey pixels are sky or out of range, and have no depth.")
    if prediction.caption:
        notes.append(f"Caption: {prediction.caption}")
    return "".join(f"<p>{escape(note)}</p>" for note in notes)


def render_message(text: str, is_error: bool = False) -> str:
    """Return `text` as a paragraph."""
    return f'<p class="error" role="alert">{escape(text)}</p>' if is_error else f"<p>{escape(text)}</p>"


def encode_cloud(prediction: Prediction) -> str:
    """Return the point cloud for cloud.js: base64 of packed records in the PLY's layout."""
    return base64.b64encode(point_cloud(prediction, DISPLAY_POINTS).tobytes()).decode()


def format_metres(metres: float) -> str:
    """Return `metres` to three significant digits, with its unit."""
    decimals = min(3, max(0, 2 - math.floor(math.log10(max(metres, 1e-3)))))
    return f"{metres:.{decimals}f} m"


def _format_measurement(label: str, measurement: Measurement) -> str:
    metres, lower, upper = map(format_metres, measurement)
    return f"<p>{label} <strong>{metres}</strong> <span>90% interval: {lower} to {upper}</span></p>"


def _format_aspect_style(prediction: Prediction) -> str:
    height, width = prediction.relative.shape
    return f'style="--aspect: {width / height:.5f}"'


def _encode_image(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
