import json

import numpy as np
import pytest
from PIL import Image

from eval.studies.lead_time import QUANTILE, simulate_approaches
from sensegym.cli.main import main
from sensegym.papers import Claim, Evidence, Findings

# By study, words from the claims whose verdict is clear even on a quick run.
VERDICTS = {
    "oracle-deadline": {
        "upper bound at the deadline": "holds",
        "1.1: steps": "fails",
    },
    "audited-spectrum": {"that are valid": "holds", "rate-only": "holds"},
    "reactive-contrast": {"mb-eig minus eq-spec": "by construction", "catches up": "fails"},
    "lead-time": {
        "one sense": "holds",
        "map clock": "holds",
        "spread": "by construction",
        "condition 3": "holds",
    },
    "threshold-equivalence": {"differ": "by construction", "corollary": "holds"},
}


@pytest.mark.parametrize("study", VERDICTS)
def test_a_quick_run_gives_verdicts_and_a_plot(study, tmp_path, capsys):
    main(["reproduce", study, "--quick", "--json", "--seed", "100", "--out", str(tmp_path / "plots")])
    report = json.loads(capsys.readouterr().out)
    for words, verdict in VERDICTS[study].items():
        assert {claim["verdict"] for claim in report["claims"] if words in claim["what"]} == {verdict}
    assert report["departures"]
    assert report["about"]
    assert report["plot"] == str(tmp_path / "plots" / f"{study}.png")
    assert np.array(Image.open(report["plot"])).std() > 10


def test_the_table_shows_both_figures_and_marks_a_quick_run(tmp_path, capsys):
    main(["reproduce", "oracle-deadline", "--quick", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("paper", "measured", "0.073", "holds", "Departures", "A quick run")
    )
    assert "The knee is" in printed
    assert "curve cut at ICV" in printed


def test_labels_reword_printed_headers_and_leave_the_json_keys():
    evidence = Evidence("", ["e12/e1", "U95", "budget"], [[1, 2, 3]], {"e12/e1": "error growth"})
    assert evidence.printed_headers == ["error growth", "upper bound", "budget"]
    (table,) = Findings("", [], print, [evidence]).to_dict()["tables"]
    assert table["rows"] == [{"e12/e1": 1, "U95": 2, "budget": 3}]


def test_an_unknown_study_lists_the_others():
    with pytest.raises(SystemExit, match=r"unknown study 'nope'.*lead-time"):
        main(["reproduce", "nope"])


@pytest.mark.parametrize(
    ("measured", "verdicts"),
    [
        (0.5, ["holds", "fails", "fails"]),
        (1.0, ["holds", "holds", "holds"]),
        (1.5, ["fails", "holds", "fails"]),
        (np.nan, ["fails", "fails", "fails"]),
    ],
)
def test_verdicts_follow_the_measurement(measured, verdicts):
    value = np.float64(measured)
    claims = [Claim.at_most("", 1, value, 1), Claim.at_least("", 1, value, 1), Claim.near("", 1, value, 0.1)]
    claims += [claims[0].by_construction("algebra"), Claim.not_tested("", 1, "no model")]
    reported = json.loads(json.dumps(Findings("", claims, print).to_dict(), allow_nan=False))["claims"]
    forced = "by construction" if verdicts[0] == "holds" else "fails"
    assert [claim["verdict"] for claim in reported] == [*verdicts, forced, "not tested"]


def test_deadlines_on_the_track_are_those_of_its_smoothest_and_roughest_road():
    steps = np.arange(1, 100)
    variances = steps + (steps - 1) * steps * (2 * steps - 1) / 6  # Of the position, under unit noises.
    longest, shortest = (np.sum(QUANTILE * roughness * variances**0.5 <= 2.5) for roughness in (0.01, 0.12))
    found = simulate_approaches(100, seed=100)
    assert (found.deadlines.min(), found.deadlines.max()) == (shortest, longest)
    assert found.budget == pytest.approx(1 / (found.deadlines.mean() + 1), rel=0.05)
    assert found.onset.min() > 1
    assert 0 <= found.last_safe.min() <= found.last_safe.max() <= longest + 5
