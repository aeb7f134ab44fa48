"""Write a `Document` as HTML, Markdown, LaTeX and CSV, escaping every value for its format."""

import base64
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jinja2

from ..utils.io import write_atomically
from .document import Document, FigureImage

_LATEX_ESCAPES = {
    **{c: f"\\{c}" for c in "#$%&_{}"},
    **{c: f"{{{c}}}" for c in "[]*"},  # otherwise parsed as arguments of a preceding line break
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    **{c: f"$\\{name}$" for c, name in zip("αβδλμ", ("alpha", "beta", "delta", "lambda", "mu"), strict=True)},
}


def collapse_whitespace(value: object) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", str(value)).strip()


def escape_markdown(value: object) -> str:
    """Escape Markdown markup, including list markers and URLs that would be autolinked."""
    text = re.sub(r"[\\`*_\[\]<>|&#~$@]|^[-+=]|:(?=//)|(?<=www)\.", r"\\\g<0>", collapse_whitespace(value))
    return re.sub(r"^\d+(?=[.)]( |$))", r"\g<0>\\", text)


def escape_latex(value: object) -> str:
    """Escape LaTeX special characters, and break ligatures such as the two hyphens of an option."""
    return re.sub(r"([-<>,])(?=\1)", r"\1{}", collapse_whitespace(value).translate(str.maketrans(_LATEX_ESCAPES)))


def escape_csv(value: object) -> object:
    """Prefix an apostrophe to strings that a spreadsheet would evaluate as formulas."""
    if not isinstance(value, str):
        return value
    return "'" * (text := collapse_whitespace(value)).startswith(("=", "+", "-", "@")) + text


def write_document(document: Document, output_directory: Path) -> None:
    figures = [image for section in document.sections for gallery in section.galleries for image in gallery.figures]
    files = {figure: f"figures/{number:03d}.{figure.suffix}" for number, figure in enumerate(figures, 1)}
    for figure, name in files.items():
        _write_file(output_directory / name, figure.data)
    write_csv(output_directory / "tables.csv", _iterate_cell_rows(document))
    plain = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    latex = plain.overlay(
        "<%", "%>", "<<", ">>", "<#", "#>", finalize=escape_latex
    )  # Jinja's braces conflict with LaTeX
    formats = {
        "report.md": plain.overlay(finalize=lambda x: x if isinstance(x, _MarkdownCode) else escape_markdown(x)),
        "report.tex": latex,
        "report.html": plain.overlay(autoescape=True),
    }
    for name, environment in formats.items():
        template = environment.get_template(f"{name}.jinja")
        text = template.render(
            document=document, files=files, embed=_encode_data_url, code=lambda x: _MarkdownCode(collapse_whitespace(x))
        )
        _write_file(output_directory / name, text.encode(errors="replace"))


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    csv.writer(text := io.StringIO()).writerows(map(escape_csv, row) for row in rows)
    _write_file(path, text.getvalue().encode(errors="replace"))


class _MarkdownCode(str):
    """Text written without escapes: a number, or one line of an indented code block."""


def _iterate_cell_rows(document: Document) -> Iterator[Sequence[object]]:
    """Yield the header of tables.csv, then one row per table cell."""
    yield (
        *("table", "models", "dataset", "split", "images", "protocol", "standard_split", "method", "trained_on"),
        *("uses_test_ground_truth", "metric", "mean", "std", "seeds", "paper"),
    )
    for table in document.tables:
        for block in table.blocks if table.key else ():
            block_fields = (
                table.key,
                block.models,
                block.dataset,
                block.split,
                block.images,
                block.protocol,
                block.standard,
            )
            for row in block.rows:
                row_fields = row.method, "+".join(row.training), row.uses_ground_truth
                for name, cell in row.cells.items():
                    yield *block_fields, *row_fields, name, cell.mean, cell.std, cell.seeds, cell.paper


def _encode_data_url(figure: FigureImage) -> str:
    return f"data:image/{figure.suffix};base64,{base64.b64encode(figure.data).decode()}"


def _write_file(path: Path, data: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
