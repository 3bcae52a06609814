import json
import subprocess
from datetime import UTC, datetime

import pytest

from sensegym import SenseGymError
from sensegym.board.entry import checksum, read_entry
from sensegym.board.provenance import this_commit
from sensegym.board.status import Verdict, read_statuses, record_verdicts


def test_an_entry_has_its_files_checksum_and_a_date(make_entry, tmp_path):
    before = datetime.now(UTC).date().isoformat()
    entry = make_entry("mine")
    path = entry.write(tmp_path)
    assert entry.checksum == read_entry(path).checksum == json.loads(path.read_text())["checksum"]
    assert before <= read_entry(path).date <= datetime.now(UTC).date().isoformat()


def test_the_commit_is_the_clones(tmp_path, monkeypatch):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q", "-b", "main"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    monkeypatch.setattr("sensegym.board.provenance.ROOT", tmp_path)
    assert this_commit() == (tmp_path / ".git/refs/heads/main").read_text().strip()
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval/protocol.toml").write_text("version = 3")
    subprocess.run([*git, "add", "eval"], check=True)
    assert this_commit() is None


@pytest.mark.parametrize("key", ["date", "commit"])
def test_markup_is_no_date_or_commit(key, make_entry, tmp_path):
    path = make_entry("mine").write(tmp_path)
    content = json.loads(path.read_text()) | {key: "<b>"}
    path.write_text(json.dumps(content | {"checksum": checksum(content)}))
    with pytest.raises(SenseGymError, match=f"its {key} is malformed"):
        read_entry(path)


def test_verdicts_are_kept_beside_the_entries(tmp_path):
    def found(*folders):
        return {key: (each.verdict, each.fresh_verdict) for key, each in read_statuses(folders).items()}

    own = tmp_path / "runs/entries"
    record_verdicts([Verdict("a", "identical", "", None, "1"), Verdict("a", "refused", "", None, "1", True)])
    record_verdicts([Verdict("b", "close", "", None, "2")], [own])
    assert found() == {"1": ("identical", "refused")}
    assert found(own) == {"1": ("identical", "refused"), "2": ("close", None)}
    (tmp_path / "runs/verified.json").write_text('{"2": {"verdict": "fine"}}')
    with pytest.raises(SenseGymError, match=r"verified\.json is damaged"):
        found(own)
