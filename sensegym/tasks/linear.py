"""Linear-Gaussian error dynamics, whose variances and deadlines have closed forms."""

from sensegym.tasks.plant import Plant


class Linear(Plant):
    """A linear system with Gaussian noise, for checking a method against closed forms.

    The truth moves by `x' = growth * x + u + noise * N(0, 1)`, under the control `u = (1 - growth) * belief`.
    So the belief holds still, and the error follows `e' = growth * e + noise * N(0, 1)`. At `h` steps after a
    sense that cleared it, its variance is `noise**2 * (growth**(2 * h) - 1) / (growth**2 - 1)`.

    There is no cue. The task re-creates one of the sensing-clocks paper.

    Args:
        growth: The error's factor per step.
        noise: The standard deviation of the noise on each step.
        tolerance: The distance above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief. The controller and the model
            carry on from that belief, and `residual` is still the whole error.
        episode_steps: The length of an episode, counting the reset.
    """

    def __init__(
        self,
        num_envs: int,
        growth: float = 1.1,
        noise: float = 0.05,
        tolerance: float = 1.0,
        reset_fraction: float = 0.0,
        episode_steps: int = 1000,
    ) -> None:
        super().__init__(num_envs, growth, noise, tolerance, reset_fraction, episode_steps)
