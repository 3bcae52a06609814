"""Keeping a job is cheap, and still notices a change to the code."""

from unittest.mock import Mock

import pytest

from sensegym.evaluation import checkpoints
from sensegym.evaluation.checkpoints import Checkpoints, Outcome

CHANGES = {
    "nothing": (lambda file: None, True, 1),
    "a cache": (lambda file: (file.parent / "__pycache__/a.pyc").touch(), True, 1),
    "line endings": (lambda file: file.write_bytes(b"a = 1\r\n"), True, 2),
    "an edit": (lambda file: file.write_bytes(b"a = 10\n"), False, 2),
    "a new file": (lambda file: file.with_name("b.py").touch(), False, 2),
    "a deletion": (lambda file: file.unlink(), False, 2),
}


@pytest.mark.parametrize(("change", "kept", "hashes"), CHANGES.values(), ids=CHANGES)
def test_the_code_is_hashed_again_only_once_it_was_touched(change, kept, hashes, tmp_path, monkeypatch):
    file = tmp_path / "agents/a.py"
    (file.parent / "__pycache__").mkdir(parents=True)
    file.write_bytes(b"a = 1\n")
    monkeypatch.setattr(checkpoints, "PACKAGE_DIRECTORY", tmp_path / "sensegym")
    monkeypatch.setattr(checkpoints, "ROOT", tmp_path)
    monkeypatch.setattr(checkpoints, "code_digest", digest := Mock(wraps=checkpoints.code_digest))
    store = Checkpoints(tmp_path / "kept")
    change(file)
    store.save("key", Outcome())
    assert (store.load("key") is not None, digest.call_count) == (kept, hashes)
