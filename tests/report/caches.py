"""Generated caches with chosen models, names and captions."""

import csv
from dataclasses import replace
from unittest import mock

from depthcal.report import ReportConfig, write_report
from tests import generated

SIZES = {"nyu": (120, 160), "kitti": (352, 1216)}


def add_split(cache, dataset, split, frames=4, *, backbone=None, text=None, standard=None, edit=None, captions=3):
    """Add a generated split to `cache`. `edit` maps a frame and its index to the frame that is stored."""
    writer, entry = generated.IndexWriter, generated.Entry

    def create_entry(dataset, split, generated_backbone, generated_text):
        return entry(dataset, split, backbone or generated_backbone, text or generated_text)

    def create_writer(storage, entry, split_frames):
        edited = tuple(edit(frame, i) if edit else frame for i, frame in enumerate(split_frames.frames))
        return writer(storage, entry, replace(split_frames, frames=edited, standard=standard))

    with mock.patch.multiple(generated, Entry=create_entry, IndexWriter=create_writer):
        size = SIZES.get(dataset, (24, 32))
        return generated.generate_cache(cache, frames, size, captions, dataset=dataset, split=split)


def run_report(cache, out, **options):
    """Write a report and return the rows of tables.csv."""
    write_report(ReportConfig(out, cache, **{"seeds": 1, "epochs": 1, "depth_loss": "sketch", **options}))
    return read_csv(out / "tables.csv")


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def filter_rows(rows, **expected):
    return [row for row in rows if expected.items() <= row.items()]
