import pytest
from scipy.special import expit, logit, ndtri

import sensegym
from sensegym.tasks.switch import Switch

SWITCH = "SenseGym/Switch-Coast-v0"


class Reversed(Switch):
    """The cue is the chance of the safe type, and no model is published."""

    def step(self, sense):
        super().step(sense)
        self.report["cue"][sense] = 1 - self.report["cue"][sense]

    def knowledge(self):
        return {}


sensegym.register_task("Test/ReversedSwitch-v0", Reversed)


def test_on_the_switch_bench_it_is_the_papers_clock():
    policy = sensegym.calibrate("eq-spec", SWITCH, seed=100)
    assert policy.certified
    assert policy.scheduler.clock["deadlines"] == [19, 4]
    admission = expit(logit(0.3) + 3 * (3 + ndtri(0.05)) - 4.5)
    assert policy.scheduler.clock["admission"] == pytest.approx(admission, abs=0.025)
    assert policy.budget == pytest.approx(0.068, abs=0.001)


def test_a_cue_that_warns_by_being_low_serves_as_well():
    ranking = sensegym.compare(
        ["eq-spec", "uniform"], "Test/ReversedSwitch-v0", 0.068, episodes=100, seed=100
    )
    assert ranking["eq-spec"].weighted_icv < 0.6 * ranking["uniform"].weighted_icv


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("Test/Process-v0", {"spread": 0.7}),
        ("SenseGym/VNJEPA-Coast-v0", {}),
        (SWITCH, {"reset_fraction": 0.5, "episode_steps": 200}),
    ],
)
def test_it_holds_its_level_without_an_exact_model(task, settings):
    result = sensegym.evaluate("eq-spec", task, episodes=400, seed=100, env_kwargs=settings)
    assert result.certified
    assert 0.01 < result.icv <= 0.15


def test_confirming_shortens_deadlines_that_exclusions_would_break():
    careless = sensegym.make_scheduler("eq-spec", alpha_mode=0.95)
    result = sensegym.evaluate(careless, SWITCH, episodes=200, seed=100, env_kwargs={"risky_share": 0.8})
    assert result.icv <= 0.15 < result.budget * 2


def test_too_few_episodes_say_how_many_are_needed():
    with pytest.raises(sensegym.NoCertificateError, match=r"at least 20 .* got 10"):
        sensegym.calibrate("eq-spec", SWITCH, episodes=10)
