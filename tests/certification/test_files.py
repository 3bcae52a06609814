import json

import numpy as np
import pytest

from sensegym import NoCertificateError, SenseGymError, certify, load_clock


def released_file(deadline=7, history=1, estimate=7, icv=0.05):
    """What 0.1.0 wrote for 13 held-out episodes of 41 to 53 rows."""
    lengths = np.arange(41, 54) - (history - 1)

    def score(steps):
        senses = np.ceil(lengths / (steps + 1))
        read = sum(step % (steps + 1) < history for length in range(41, 54) for step in range(length))
        share = icv + (steps - deadline) / 100
        return {
            "deadline": steps,
            "icv": share,
            "icv_u95": share + 0.2,
            "budget": senses.sum() / lengths.sum(),
            "sensing_saved": 1 - read / sum(range(41, 54)),
        }

    own = score(deadline)
    return {
        "format": "sensegym-certificate",
        "version": 1,
        "certified": True,
        "deadline": deadline,
        "sensing_saved": own["sensing_saved"],
        "held_out_icv": own["icv"],
        "held_out_icv_u95": own["icv_u95"],
        "held_out_episodes": 13,
        "alpha": 0.1,
        "tolerance": 1.0,
        "model": "my.py",
        "history": history,
        "estimate": score(estimate),
        "columns": ["x"],
        "notes": [],
    }


def damaged(data):
    """Every truncation, every flip of one bit, and every digit in place of another."""
    for place, byte in enumerate(data):
        yield data[:place]
        digits = b"0123456789" if chr(byte).isdigit() else b""
        for other in {*(byte ^ 1 << bit for bit in range(8)), *digits}:
            yield data[:place] + bytes([other]) + data[place + 1 :]


def clocks_after_damage(path):
    clocks, data = set(), path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for variant in damaged(data):
            file.seek(0)
            file.truncate(file.write(variant))
            try:
                clock = load_clock(path)
            except SenseGymError:
                continue
            clocks.add((clock.deadline, clock.history))
    return clocks


@pytest.mark.parametrize(("episodes", "clocks"), [(50, {(7, 1)}), (5, set())])
def test_a_damaged_file_never_loads_as_another_clock(tmp_path, episodes, clocks):
    certify([np.arange(40.0) + start for start in range(episodes)], 7.5).save(tmp_path / "c.json")
    assert clocks_after_damage(tmp_path / "c.json") == clocks


@pytest.mark.parametrize(("deadline", "history", "estimate"), [(7, 1, 7), (3, 1, 6), (3, 2, 3), (0, 1, 2)])
def test_a_released_file_opens_and_is_checked_against_itself(tmp_path, deadline, history, estimate):
    (tmp_path / "c.json").write_text(json.dumps(released_file(deadline, history, estimate)))
    assert clocks_after_damage(tmp_path / "c.json") == {(deadline, history)}


def test_a_released_file_that_refutes_itself_is_refused(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(released_file(icv=0.13)))
    assert load_clock(tmp_path / "c.json").deadline == 7
    (tmp_path / "c.json").write_text(json.dumps(released_file(icv=0.565)))
    with pytest.raises(NoCertificateError, match=r"held-out ICV of 0\.565 refutes"):
        load_clock(tmp_path / "c.json")


@pytest.mark.parametrize(
    "text", ["[" * 100_000, "3", "null", '{"format": "sensegym-certificate", "version": 1}']
)
def test_other_json_is_named(tmp_path, text):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(SenseGymError, match="damaged"):
        load_clock(tmp_path / "c.json")
