from typing import Any

import sensegym
from sensegym.toolkit import input_choices

HazardClock: Any = type(sensegym.make_scheduler("hazard-clock"))


@sensegym.register_scheduler("hazard-clock-physics")
class HazardClockPhysics(HazardClock):
    """`hazard-clock` with inputs that simulate Push-T's true physics. On other tasks, the two are the same.

    Two filters estimate the T's centre of gravity from the senses, and predict the error that it causes. They
    use the true physics even where the agent's own model is learned, but never the hidden state.

    Args:
        alpha: As for `hazard-clock`.
        rounds: As for `hazard-clock`.
    """

    task_specific = True

    def propose_inputs(
        self, sample: sensegym.Observation, data: sensegym.FittingData
    ) -> list[dict[str, Any]]:
        if data.knowledge.get("family") != "pusht" or sample["belief"].shape[1:] != (5,):
            return super().propose_inputs(sample, data)
        (inputs,) = input_choices(sample, data.episode_steps, vectors=False)
        return [inputs | {"pushing": True, "filtering": True}]
