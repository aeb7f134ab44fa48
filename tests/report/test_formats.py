"""Escaping of captions and names in every output format."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from depthcal.report.document import Cell, Document, FigureImage, Gallery, Note, Section, Table, TableBlock, TableRow
from depthcal.report.writers import collapse_whitespace, escape_latex, write_document
from tests.report.caches import read_csv

TEXTS = [
    '<b>bold</b> &amp; "quoted"></figure><i>',
    "=1+1",
    "+1",
    "- item",
    "@home",
    "1. first",
    "a | b\n\n# c *d* _e_ `f` [g](h) ![i](j) ~~k~~",
    r"50% of $x^2$ & #1 {a_b} \textbf{c} \\ [2pt] --d",
    "{{ 1 + 1 }} << 2 >>",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_sample_document(text, directory, with_figure=True):
    """Write a document with `text` in every field that can hold user input."""
    row = TableRow("paper", (text,), [text], {"abs_rel": Cell(-0.5, 0.25, 2, 0.125)})
    block = TableBlock(text, text, "test", 1, "full", None, [row])
    table = Table("I", text, ["Method"], {"abs_rel": "AbsRel"}, [block], [Note(text, text)])
    gallery = Gallery(text, [FigureImage(b"", "png", text, text)] * with_figure)
    write_document(Document([(text, text)], [Section("Results", "Words.", [table], [gallery])]), directory)
    return {suffix: (directory / f"report.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "md", "tex")}


@pytest.mark.parametrize("text", TEXTS)
def test_user_text_is_escaped_in_every_format(text, tmp_path):
    plain, special = write_sample_document("word", tmp_path), write_sample_document(text, tmp_path)
    markdown = MarkdownIt().enable(["table", "strikethrough"]).render
    for suffix, render in {"html": str, "md": markdown}.items():
        expected, page = Page(render(plain[suffix])), Page(render(special[suffix]))
        assert page.tags == expected.tags and "td" in page.tags
        assert collapse_whitespace(page.text) == collapse_whitespace(expected.text.replace("word", text))
    assert all(link.startswith(("data:image/", "#")) for link in Page(special["html"]).links)
    assert special["tex"] == plain["tex"].replace("word", escape_latex(text))
    assert not re.search(r"[\\%$&#^_~{}\[\]]", re.sub(r"\\text\w+\{\}|\\[%$&#_{}]|\{[][*]?\}", "", escape_latex(text)))
    [row] = read_csv(tmp_path / "tables.csv")
    assert row["models"] == row["trained_on"] == "'" * (text[0] in "=+-@") + collapse_whitespace(text)
    assert (row["mean"], row["std"], row["paper"]) == ("-0.5", "0.25", "0.125")


@pytest.mark.integration
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_compiled_latex_contains_original_text(tmp_path):
    write_sample_document(TEXTS[-2], tmp_path, with_figure=False)
    subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "report.tex"], cwd=tmp_path, check=True, capture_output=True
    )
    printed = subprocess.check_output(["pdftotext", "report.pdf", "-"], cwd=tmp_path, text=True)
    assert TEXTS[-2].replace(" ", "") in re.sub(r"\s", "", printed)
