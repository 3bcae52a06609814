import numpy as np
import pytest

import sensegym
from sensegym import certify, load_clock
from sensegym.bundled import ROOT, import_file


def walks(episodes, steps):
    return np.random.default_rng(0).normal(0, 0.1, (episodes, steps)).cumsum(axis=1)


@pytest.mark.parametrize(("model", "history"), [("hold", 1), ("velocity", 2)])
def test_the_replay_is_what_the_saved_clock_gets_in_a_loop(model, history, tmp_path):
    episodes = walks(3, 700)
    found = certify(list(episodes), 0.7, model=model)
    found.save(tmp_path / "c.json")
    clock, violated, readings = load_clock(tmp_path / "c.json", online=True), [], 0
    for truth in episodes:
        clock.reset()
        belief = speed = 0.0
        for step, value in enumerate(truth):
            belief += speed
            if clock.tick():
                clock.observe(abs(value - belief))
                readings += 1
            if clock.steps_to_sense == 0:
                belief, speed = value, value - truth[step - history + 1]
                violated.append(False)
            elif step >= history:
                violated[-1] |= abs(value - belief) > 0.7
    online = found.online
    assert (found.deadline, online.senses, online.late_share) == (
        None,
        clock.senses,
        clock.late / clock.senses,
    )
    assert (online.icv, online.sensing_saved) == pytest.approx((np.mean(violated), 1 - readings / 2100))
    assert 0.03 < online.late_share <= 0.1
    assert "Online clock" in str(found)


def test_traces_are_never_read_past_their_horizon():
    online = certify(sensegym.record_traces("hold", list(walks(2, 500)), horizon=5), 100).online
    assert (online.longest, online.late_share, online.steps) == (4, 0, 1000)


def test_a_long_log_is_replayed_over_its_end(monkeypatch):
    monkeypatch.setattr("sensegym.certification.online_replay.MAX_STEP_COUNT", 450)
    episodes = walks(3, 300)
    episodes[0] *= 100
    online = certify(list(episodes), 5).online
    assert (online.steps, online.passed_share) == (450, 0)


def test_a_released_file_gives_an_online_clock():
    clock = load_clock(ROOT / "tests/released/0.1.0/certificate.json", online=True)
    assert clock.longest >= 30
    assert clock.tick()


def test_the_level_holds_in_closed_loop_and_after_a_jump_where_a_certificate_fails():
    script = import_file(ROOT / "eval/online_clock.py")
    fixed, online = script.cartpole(60).values()
    assert fixed["icv"] > 0.5
    assert max(online["passed"], online["icv"]) <= 0.1
    assert online["budget"] < 0.9
    _, fixed, _, online = script.noise_jump(3000).values()
    assert fixed["icv"] > 0.5
    assert online["late"] <= 0.1 + 5 / (3000 * online["budget"])
    assert online["icv"] <= 0.1


def test_the_level_holds_on_real_recordings(real_data):
    camera = certify(real_data / "tum_rgbd/freiburg1_xyz-groundtruth.txt", 0.05, columns="tx,ty,tz")
    for online in (camera.online, certify(real_data / "lerobot_so101", 10).online):
        assert max(online.passed_share, online.icv) <= 0.1
        assert online.sensing_saved > 0.6


def test_a_guarantee_names_its_scope(task_settings):
    replay = "SenseGym/Trace-Coast-v0"
    assert "under recorded actions" in certify(list(walks(40, 30)), 1).guarantee
    for task, scope in [("Test/Process-v0", "in closed loop and"), (replay, "under recorded actions")]:
        for run in (sensegym.calibrate, sensegym.evaluate):
            assert run(
                "uniform", task, alpha=0.2, episodes=40, env_kwargs=task_settings(task)
            ).guarantee.startswith(scope)
