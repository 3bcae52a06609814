import numpy as np
import pytest

from sensegym.bundled import ROOT, import_file
from sensegym.core.seeds import Split
from sensegym.tasks.vnjepa import VNJEPA
from sensegym.vnjepa.shipped import FOLDER, TRACED, load_model, load_shard, load_tosses, task_traces
from sensegym.vnjepa.tracing import RESOLUTION

SHARDS = (Split.FIT, Split.THRESHOLD, Split.TEST)


def test_the_files_are_small():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 15e6


def test_no_toss_is_shipped_twice():
    last_poses = np.array([poses[-1] for shard in SHARDS for poses in load_tosses(shard).split()])
    assert len(np.unique(last_poses, axis=0)) == len(last_poses) == 5000


@pytest.mark.parametrize("checkpoint", TRACED)
@pytest.mark.parametrize("shard", SHARDS)
def test_the_traces_are_the_checkpoints_errors_rounded_up(checkpoint, shard):
    model, tosses, traces = load_model(checkpoint), load_tosses(shard), load_shard(checkpoint, shard)
    assert (traces.shards == shard).all()
    np.testing.assert_array_equal(traces.episode_ends, tosses.ends)
    starts = np.flatnonzero(tosses.steps_left >= 16)[::500]
    belief = model.encode(tosses.vectors(starts))
    for column in range(16):
        before, belief = belief, model.predict(belief)
        truth = model.encode(tosses.vectors(starts + column + 1))
        for stored, exact in [(traces.errors, belief - truth), (traces.travel, belief - before)]:
            np.testing.assert_allclose(
                stored[starts, column], model.norm(exact) + RESOLUTION / 2, atol=RESOLUTION / 2 + 2e-3
            )


def test_the_tolerance_is_passed_by_a_tenth_of_three_step_coasts():
    traces, starts = load_shard("vn-1", Split.FIT), load_tosses(Split.FIT).steps_left >= 3
    assert np.mean(traces.errors[starts, :3].max(axis=1) > traces.tolerance) == pytest.approx(0.1, abs=0.01)


def test_the_cue_is_calibrated_on_other_tosses():
    traces = task_traces("vn-1")
    traces = traces.select(traces.shards == Split.THRESHOLD)
    violated = np.maximum.accumulate(traces.errors, axis=1) > traces.tolerance
    for part in np.array_split(np.argsort(traces.cue), 4):
        assert violated[part].mean() == pytest.approx(traces.cue[part].mean(), abs=0.06)


@pytest.mark.parametrize("checkpoint", TRACED)
def test_the_task_takes_its_ranked_budgets_and_plays_every_toss(checkpoint):
    world = VNJEPA(1, checkpoint)
    for budget in (0.1, 0.15, 0.25):
        world.check_budget(budget)
    assert len(set(world.traces.clusters)) == 5000


def test_the_model_is_certified_on_real_tosses(real_data):
    from sensegym import certify

    script = import_file(ROOT / "eval/real_tosses.py")
    certificate = certify(script.real_traces(script.read_tosses(real_data / "cube_tosses/cube_tosses.npz")))
    assert certificate.episodes == 538  # The other 32 repeat a toss, turned about the vertical.
    assert certificate.deadline >= 1
    assert certificate.held_out_icv_u95 <= 0.15
