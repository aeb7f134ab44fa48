"""The page's state and HTML, without Gradio or a browser."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from depthcal.app import views
from depthcal.app.session import Session
from depthcal.commands import app, main
from depthcal.errors import DepthcalError
from tests.predict.fakes import create_prediction_from_depth


@pytest.fixture
def session():
    """A wall at 4 m below ten rows of sky, with a focal length of 500 px."""
    depth = np.full((201, 401), 4.0)
    depth[:10] = np.inf
    prediction = create_prediction_from_depth(depth)
    return Session("wall.jpg", prediction, prediction)


def test_clicks_alternate_between_distance_and_length(session):
    session.select_point(0.5, 0.5)
    assert "Distance <strong>4.00 m" in views.render_measurement(session)
    session.select_point(1.0, 0.5)
    assert session.points == [(200, 100), (400, 100)]
    assert "Length <strong>1.60 m" in views.render_measurement(session)
    session.select_point(0.0, 1.0)
    assert session.points == [(0, 200)]


@pytest.mark.parametrize(("x", "y", "message"), [(0.5, 0.01, "sky"), (-0.1, 0.5, "outside"), (np.nan, 0.5, "outside")])
def test_invalid_click_keeps_the_selection(session, x, y, message):
    session.select_point(0.5, 0.5)
    with pytest.raises(DepthcalError, match=message):
        session.select_point(x, y)
    assert session.points == [(200, 100)]


def test_known_length_replaces_the_previous_one_and_can_be_reset(session):
    with pytest.raises(DepthcalError, match="two ends"):
        session.apply_known_length(1.0)
    session.points = [(200, 100), (400, 100)]
    session.apply_known_length(16.0)
    session.apply_known_length(0.8)
    for invalid_length in (None, 0, -1, np.nan):
        with pytest.raises(DepthcalError, match="metres"):
            session.apply_known_length(invalid_length)
    assert session.prediction.depth[100, 200] == pytest.approx(2)
    assert "multiplied by 0.5" in views.render_details(session)
    session.reset_scale()
    assert session.prediction.depth[100, 200] == pytest.approx(4)


def test_outputs_are_replaced_after_a_correction(session, tmp_path):
    session.points = [(200, 100), (400, 100)]
    session.write_outputs(tmp_path)
    session.apply_known_length(0.8)
    paths = {path.name: path for path in session.write_outputs(tmp_path)}
    assert list(tmp_path.iterdir()) == [session.output_directory]
    assert np.load(paths["wall.npy"])[100, 200] == pytest.approx(2)
    assert json.loads(paths["wall.json"].read_text())["known_lengths"] == [[200, 100, 400, 100, 0.8]]


def test_details_report_an_unused_focal_length_and_escape_the_caption(session):
    session.prediction = replace(session.prediction, caption="<b>wall</b>", novelty=2.0)
    details = views.render_details(session)
    for expected in ("500 px", "do not use it", "unlike the training data", "&lt;b&gt;wall"):
        assert expected in details


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(app, "find_spec", lambda name: None)
    assert "`app` extra" in CliRunner().invoke(main, ["app"]).stderr
