"""Scores by group, compared with means computed from images.csv."""

import statistics
from dataclasses import replace

import pytest

from depthcal.errors import DepthcalError
from depthcal.report import experiments
from tests.report.caches import add_split, filter_rows, read_csv, run_report

pytestmark = pytest.mark.integration

GROUP_COUNT, FRAME_COUNT = 150, 200


def get_group_name(frame_index):
    return f"=cam_{frame_index % GROUP_COUNT:03d} <b>"


@pytest.fixture(scope="module")
def grouped_report(tmp_path_factory):
    """Return the cache, the output directory and the devices that `score_split` received."""
    cache, directory = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("report")
    add_split(cache, "mycam", "train", 24)
    add_split(cache, "mycam", "test", FRAME_COUNT, edit=lambda frame, i: replace(frame, group=get_group_name(i)))
    add_split(cache, "single", "test", 2)
    devices, score_split = [], experiments.score_split

    def record_device(*args, **kwargs):
        devices.append(kwargs["device"])
        return score_split(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiments, "score_split", record_device)
        run_report(cache, directory, device="cpu:0")
    return cache, directory, devices


@pytest.fixture(scope="module")
def expected_errors(grouped_report):
    """Group name -> method -> AbsRel."""
    images = filter_rows(read_csv(grouped_report[1] / "images.csv"), dataset="mycam")
    return {
        get_group_name(index): {
            method: statistics.fmean(float(image[method]) for image in images[index::GROUP_COUNT])
            for method in ("paper", "rsa", "default", "oracle")
        }
        for index in range(GROUP_COUNT)
    }


def test_device_option_reaches_scoring(grouped_report):
    assert grouped_report[2] == ["cpu:0", "cpu:0"]


def test_csv_has_every_group_and_method(grouped_report, expected_errors):
    rows = filter_rows(read_csv(grouped_report[1] / "groups.csv"), dataset="mycam")
    rows_by_key = {(row["group"], row["method"]): row for row in rows}
    assert len(rows) == len(rows_by_key) == GROUP_COUNT * 7
    assert sum(int(row["images"]) for row in filter_rows(rows, method="global")) == FRAME_COUNT
    for group, errors in expected_errors.items():
        actual = {method: float(rows_by_key[f"'{group}", method]["abs_rel"]) for method in errors}
        assert actual == pytest.approx(errors)


@pytest.mark.parametrize("suffix", ["html", "md", "tex"])
def test_tables_list_highest_and_lowest_groups_and_mean(grouped_report, expected_errors, suffix):
    text = (grouped_report[1] / f"report.{suffix}").read_text(encoding="utf-8").replace("\\_", "_")
    ranking = sorted(expected_errors, key=lambda group: -expected_errors[group]["default"])
    offsets = [text.find(group.split()[0][1:]) for group in ranking]
    listed_offsets = offsets[:10] + offsets[-10:]
    assert listed_offsets == sorted(listed_offsets) and listed_offsets[0] > 0
    assert set(offsets[10:-10]) == {-1}
    mean = statistics.fmean(errors["default"] for errors in expected_errors.values())
    assert f"{mean:.3f}" in text.partition("Unweighted mean of all groups")[2].partition("The default recipe has")[0]
    assert f"of {GROUP_COUNT} groups" in text and "single by group" not in text


def test_user_groups_csv_in_earlier_report_directory_is_not_overwritten(grouped_report, tmp_path):
    cache, directory, _ = grouped_report
    (tmp_path / "images.csv").write_bytes((directory / "images.csv").read_bytes())
    (tmp_path / "groups.csv").write_text("scene,notes")
    with pytest.raises(DepthcalError, match=r"groups\.csv is not from an earlier report"):
        run_report(cache, tmp_path)
    assert (tmp_path / "groups.csv").read_text() == "scene,notes"
