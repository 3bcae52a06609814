"""The cue-conditioned switch bench of the sensing-clocks paper, with constants fitted to its tables."""

import numpy as np

from sensegym.errors import SenseGymError, check_range
from sensegym.tasks.plant import Plant


class Switch(Plant):
    """One number drifts slowly, until a rare event makes its error grow fast. A noisy cue warns of that.

    It re-creates a task of the sensing-clocks paper. The paper gives almost no constants, so ours were fitted
    to its tables. The optimum is known, and `bayes_frontier` computes it.

    On each step the error becomes `growth * error + noise * N(0, 1)`, and a sense clears it. Each sense also
    draws a hidden type, safe or risky. Before any step of a risky interval, `growth` may switch to
    `expansive_growth` until the next sense. That switch is the task's event.

    The `cue` is the chance that the type is risky, given one noisy signal. The belief holds still while
    coasting, so `motion` is 0. A scheduler needs only `cue` and `age`.

    Args:
        persistent: Keep the type across senses. Otherwise a scheduler can shed a risky type by sensing again.
        growth: The error's factor per step, before the switch.
        expansive_growth: The factor after the switch.
        noise: The standard deviation of the noise on each step.
        switch_chance: The chance of the switch on each step of a risky interval.
        risky_share: The chance of the risky type.
        cue_separation: The signal's mean if the type is risky. Its mean is 0 if safe, and its variance is 1.
        redraw_chance: With `persistent`, the chance on each step that the type is drawn afresh.
        tolerance: The distance above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief. The controller and the model
            carry on from that belief, and `residual` is still the whole error.
        episode_steps: The length of an episode, counting the reset.
    """

    has_risk_labels = True

    def __init__(
        self,
        num_envs: int,
        persistent: bool = False,
        growth: float = 0.98,
        expansive_growth: float = 1.4,
        noise: float = 0.12,
        switch_chance: float = 0.05,
        risky_share: float = 0.3,
        cue_separation: float = 3.0,
        redraw_chance: float = 0.02,
        tolerance: float = 1.0,
        reset_fraction: float = 0.0,
        episode_steps: int = 1000,
    ) -> None:
        super().__init__(num_envs, growth, noise, tolerance, reset_fraction, episode_steps)
        if persistent not in (False, True):
            raise SenseGymError(f"persistent must be True or False, got {persistent!r}")
        self.set_rules(
            persistent=persistent,
            expansive_growth=check_range("expansive_growth", expansive_growth, low=growth),
            switch_chance=check_range("switch_chance", switch_chance, 0, 1),
            risky_share=check_range("risky_share", risky_share, 0, 1),
            cue_separation=check_range("cue_separation", cue_separation, low=0),
            redraw_chance=check_range("redraw_chance", redraw_chance, 0, 1) * persistent,
        )

    def onsets(self) -> np.ndarray:
        share, redraw, chance = map(self.rule, ("risky_share", "redraw_chance", "switch_chance"))
        transition = (1 - redraw) * np.eye(2) + redraw * np.array([1 - share, share])
        survival = transition * [1, 1 - chance]
        # Column s: from each type at the sense, pass s steps unswitched and then switch.
        onsets, power = transition[:, 1:] * chance, survival
        while onsets.shape[1] < self.episode_steps:
            onsets, power = np.hstack([onsets, power @ onsets]), power @ power
        return onsets[:, : self.episode_steps]
