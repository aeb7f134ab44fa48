"""The results file, and the tables that are generated from it."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from itertools import groupby
from pathlib import Path

from .measurement import Measurement

RESULTS_PATH = Path(__file__).with_name("results.csv")
SPEED_PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
MACHINE_COLUMNS = "hardware", "limits", "versions", "date"
COLUMNS = "topic", *(field.name for field in fields(Measurement)), "speedup", "status", *MACHINE_COLUMNS
TABLE_BLOCK = re.compile(r"(<!-- results: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
"""Names topics, or `hardware`, or `missed` for the rows that miss a requirement."""

type Record = Mapping[str, str]


def create_record(topic: str, measurement: Measurement, machine: Mapping[str, str]) -> Record:
    values = asdict(measurement) | {"speedup": measurement.speedup, "status": measurement.status}
    cells = {name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in values.items()}
    return {"topic": topic, **{name: "" if values[name] is None else cells[name] for name in values}, **machine}


def read_records(path: Path) -> list[Record]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def update_records(path: Path, records: Sequence[Record]) -> None:
    """Add `records` to the file, replacing earlier rows of the same topic on the same hardware."""
    replaced = {(record["topic"], record["hardware"]) for record in records}
    retained = [record for record in read_records(path) if (record["topic"], record["hardware"]) not in replaced]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows([*retained, *records])


def render_page(text: str, records: Sequence[Record]) -> str:
    """Return `text` with the content of each `TABLE_BLOCK` generated from `records`."""

    def render_block(match: re.Match) -> str:
        topics = match[2].split()
        if topics == ["hardware"]:
            latest = {record["hardware"]: record for record in records}.values()
            body = _format_markdown([MACHINE_COLUMNS, *([row[name] for name in MACHINE_COLUMNS] for row in latest)])
        elif topics == ["missed"]:
            missed = [record for record in records if record["status"] == "missed"]
            body = _format_by_hardware(missed) or "No measured row misses its requirement."
        else:
            selected = [record for topic in topics for record in records if record["topic"] == topic]
            body = _format_by_hardware(selected) or "Not measured."
        return f"{match[1]}\n{body}\n\n{match[3]}"

    return TABLE_BLOCK.sub(render_block, text)


def format_table(records: Sequence[Record]) -> str:
    """Return a Markdown table of `records`, without the columns that are empty in all of them."""
    rows = [_format_cells(record) for record in records]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return _format_markdown([header, *([row[name] for name in header] for row in rows)])


def _format_by_hardware(records: Sequence[Record]) -> str:
    groups = groupby(sorted(records, key=lambda record: record["hardware"]), lambda record: record["hardware"])
    return "\n\n".join(f"On {hardware}:\n\n{format_table(list(group))}" for hardware, group in groups)


def _format_cells(record: Record) -> dict[str, str]:
    fraction = record["limit_fraction"]
    return {
        "work": record["work"],
        "time": _format_duration(record["seconds"]),
        "peer": record["peer"],
        "peer's time": _format_duration(record["peer_seconds"]),
        **{name: _format_number(record[name], "x") for name in ("speedup", "required", "aim")},
        "status": "**missed**" if record["status"] == "missed" else record["status"],
        "peak memory": _format_number(record["peak_mb"], " MB"),
        "fraction of limit": fraction and f"{float(fraction):.0%} of {record['limit']}",
        "note": record["note"],
    }


def _format_duration(seconds: str) -> str:
    if not seconds:
        return ""
    scale, unit = (1, " s") if float(seconds) >= 1 else (1e3, " ms") if float(seconds) >= 1e-3 else (1e6, " µs")
    return _format_number(str(float(seconds) * scale), unit)


def _format_number(value: str, unit: str) -> str:
    return value and format(float(value), ",.0f" if float(value) >= 100 else ".3g") + unit


def _format_markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
