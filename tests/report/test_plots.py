import numpy as np
from matplotlib.figure import Figure

from sensegym.report.plots import line_styles, plot_tables
from sensegym.report.tables import Column, Estimate, Table


def test_no_two_lines_look_alike():
    names = ["uniform", "clairvoyant", *(f"s{index:03}" for index in range(280))]
    styles, axis = line_styles(names), Figure().add_subplot()
    lines = [axis.plot([0, 1], **styles[name])[0] for name in names]
    strokes = [(line.get_color(), styles[name]["linestyle"]) for name, line in zip(names, lines, strict=True)]
    assert len(set(strokes[:42])) == 42  # Even where their markers are hidden.
    assert len(set(zip(strokes, (line.get_marker() for line in lines), strict=True))) == len(names)


def test_a_table_is_plotted_at_its_columns_positions():
    def make_estimate(value, position=None):
        return Estimate("", value=value, interval=(value - 0.1, value + 0.2), decimals=1, position=position)

    columns = ["delay", *(Column(f"horizon {horizon}", position=horizon) for horizon in (4, 8))]
    table = Table(
        "", columns, [["delay 0", make_estimate(0.5), make_estimate(0.7, position=9)]], keys=["delay"]
    )
    (axis,) = plot_tables({"Task": table}, "horizon", "success").axes
    assert axis.lines[0].get_xydata().tolist() == [[4, 0.5], [9, 0.7]]
    assert axis.collections[0].get_paths()[0].vertices[:2].tolist() == [[4, 0.7], [4, 0.4]]


def make_table(budgets):
    estimates = [
        Estimate("", value=0.1 + rank / 1000, interval=(0.05, 0.3), decimals=3) for rank in range(12)
    ]
    names = [*"abcdefghij", "uniform", "mine"]
    rows = [[name, *[estimate] * len(budgets)] for name, estimate in zip(names, estimates, strict=True)]
    columns = [Column(f"budget {budget}", position=budget) for budget in budgets]
    return Table("", ["scheduler", *columns], rows, keys=["scheduler"])


def test_a_few_lines_are_named_apart_and_one_budget_has_labelled_rows():
    tables = {"One": make_table([0.1]), "Two": make_table([0.1, 0.2])}
    lines, rows = plot_tables(tables, "budget", "score", own_names={"mine"}).axes
    *labels, note = lines.texts
    assert [label.get_text() for label in labels] == ["a", "b", "c", "uniform", "mine"]
    assert note.get_text() == "grey: 7 others"
    assert np.diff([label.get_position()[1] for label in labels]).min() > 0.05
    assert [label.get_text() for label in rows.get_yticklabels()] == [*"abcdefghij", "uniform", "mine"]
    assert rows.get_xlabel() == "score at budget 0.1"
