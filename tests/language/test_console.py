"""Warning filters and logger state under `report_progress`."""

import logging
import os
import warnings

import pytest

from depthcal.commands.console import report_progress


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "DEPTHCAL_DEBUG"})


def test_explicit_warning_filters_take_precedence():
    with warnings.catch_warnings(action="error"), pytest.raises(DeprecationWarning), report_progress():
        warnings.warn("deprecated call", DeprecationWarning, stacklevel=1)


@pytest.mark.parametrize(("debug", "expected_count"), [("", 0), ("1", 1)])
def test_library_warnings_are_shown_only_in_debug_mode(debug, expected_count):
    os.environ["DEPTHCAL_DEBUG"] = debug
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        with report_progress():
            warnings.warn("library message", UserWarning, stacklevel=1)
    assert len(caught) == expected_count


def test_log_messages_are_printed_verbatim_and_logger_is_restored(capsys):
    logger = logging.getLogger("depthcal")
    state = logger.level, logger.propagate, list(logger.handlers)
    with report_progress():
        logger.warning("[bold]a.png :smile:")
    assert capsys.readouterr().err == "Warning: [bold]a.png :smile:\n"
    assert (logger.level, logger.propagate, logger.handlers) == state
