import pytest

import sensegym
from sensegym.report import progress as module
from sensegym.report.progress import progress, spinner


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def log(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(module, "LOG_SECONDS", -1)


def compare():
    return sensegym.compare(["uniform", "random"], "Test/Process-v0", 0.1, episodes=20)


def test_compare_shows_a_bar_in_a_terminal(terminal, capsys):
    compare()
    out, err = capsys.readouterr()
    assert "Comparing" in err
    assert out == ""


def test_compare_is_quiet_in_a_log(log, capsys):
    compare()
    assert capsys.readouterr() == ("", "")


def test_only_the_outermost_work_is_shown(terminal, capsys):
    for _ in progress(range(2), "Outer"):
        with spinner("Waiting"):
            compare()
    err = capsys.readouterr().err
    assert "Outer" in err
    assert "Comparing" not in err
    assert "Waiting" not in err


def test_a_spinner_gives_way_to_a_bar_and_comes_back(terminal, capsys):
    with spinner("Waiting"):
        for _ in progress(range(2), "Counting"):
            assert not module._shown.spinner._live.is_started
        assert module._shown.spinner._live.is_started
    assert "Counting" in capsys.readouterr().err


def test_work_that_fails_does_not_silence_the_next(log, capsys):
    with pytest.raises(ZeroDivisionError):
        [1 / item for item in progress([0], "First")]
    assert list(progress("ab", "Second")) == ["a", "b"]
    assert capsys.readouterr().err.splitlines() == ["Second: 1 of 2", "Second: 2 of 2"]


def test_a_description_is_not_read_as_markup(terminal, capsys):
    with spinner("[/a]"):
        assert list(progress("x", "[/b]")) == ["x"]
    assert "[/b]" in capsys.readouterr().err
