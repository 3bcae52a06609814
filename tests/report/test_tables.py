"""One table in every rendering: no value is lost, and text stays text."""

import csv
import html
import io
import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sensegym.report.tables import PAGE_WIDTH, Cell, Estimate, Table, render_text

MARKUP = "[bold]a[/] :smile: <b>x</b> *y* _z_ `c` [l](u) a|b & 5% $m$ \\input{f} www.a.b"


def make_text_table(text):
    return Table("", ["name", text], [[text, Cell(text)]], keys=["name"])


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("width", range(5, 30))
def test_a_wide_table_is_split_and_loses_nothing(width, compact):
    values = [f"{index:x>{width}}" for index in range(9)]
    columns = ["rank", "scheduler", *"ABCDEFGHI"]
    text = render_text(Table("Title", columns, [[1, "mine", *values]], keys=["scheduler"], compact=compact))
    lines = text.splitlines()
    assert max(map(len, lines)) <= PAGE_WIDTH
    assert [word for line in lines if "mine" in line for word in line.split() if "x" in word] == values
    assert text.count("Title") == text.count("rank") == 1


@pytest.mark.parametrize(("column_count", "part_count"), [(1, 1), (3, 1), (4, 2), (7, 3)])
def test_a_table_is_split_no_more_than_necessary(column_count, part_count):
    values = [f"0.11{index} (0.077 to 0.176) *" for index in range(column_count)]
    columns = ["scheduler", *(f"budget {index}" for index in range(column_count))]
    table = Table("", columns, [["adaptive-conformal", *values]], keys=["scheduler"], compact=True)
    assert render_text(table).count("adaptive-conformal") == part_count


def test_the_terminal_shows_markup_verbatim():
    assert render_text(Table(MARKUP, [MARKUP], [[MARKUP], [Cell(MARKUP)]])).count(MARKUP) == 4


@given(st.text(string.punctuation + "a1 \n", min_size=1).filter(str.strip) | st.just(MARKUP))
def test_markdown_renders_text_verbatim(text):
    page = MarkdownIt("js-default", {"html": True}).render(make_text_table(text).to_markdown())
    cells = re.findall("<td>(.*?)</td>", page)
    assert not any("<" in cell for cell in cells)
    assert [html.unescape(cell) for cell in cells] == [" ".join(text.split())] * 2


@given(st.text(string.punctuation + "a \n") | st.just(MARKUP))
def test_latex_has_no_special_character_left(text):
    row = make_text_table(text).to_latex().splitlines()[4].removesuffix(r" \\")
    escapes = r"\\text(backslash|asciitilde|asciicircum|less|greater|bar)\{\}|\\[&%$#_{}]|\{[\[*]\}"
    assert re.findall(r"[\\&%$#_{}~^\[*]", re.sub(escapes, "", row)) == ["&"]


@pytest.mark.parametrize("quote_text", [False, True])
@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", "\ta", "\ra", " =a", "\n=a"])
def test_csv_disables_formulas_in_values_and_titles(text, quote_text):
    rows = csv.reader(io.StringIO(make_text_table(text).to_csv(quote_text), newline=""))
    assert list(rows) == [["name", f"'{text}"], [f"'{text}", f"'{text}"]]


def test_an_estimate_in_each_rendering():
    estimate = Estimate("-0.12", value=-0.1234, interval=(-0.2, 0.051), decimals=2, bold=True)
    table = Table("", ["horizon", "delay 0"], [[8, estimate]], keys=["horizon"])
    assert "-0.12 (-0.20 to 0.05) *" in render_text(table)
    assert table.to_csv() == "horizon,delay 0\n8,-0.1234\n"
    assert table.to_markdown() == "| Horizon | Delay 0 |\n|---|--:|\n| 8 | **-0.12** |"
    assert r"8 & \textbf{\boldmath$-0.12$} {\scriptsize [$-0.20$, $0.05$]} \\" in table.to_latex()
