"""Learn the probability of a first violation, then learn when to stop coasting.

1. The hazard. A network predicts what the coming step would meet if it coasted: no violation, the interval's
   FIRST, or one that ALREADY happened. A first violation makes the whole interval count, so that step adds to
   the weighted ICV, in expectation,

       cost = P(ALREADY) + (age + 1) * P(FIRST).

2. The stopping rule. At a budget, the best rule minimizes the mean of cost + price * sense over all steps,
   for the price that spends the budget. To sense once `cost` exceeds a threshold does so if `cost` only
   grows, and every sense starts the same kind of interval. Elsewhere that is myopic, so there is a
   correction:

       urgency = SHARPNESS * log(cost) + correction.

3. Policy iteration. A noisy policy senses with the probability p = sigmoid(urgency - threshold). The network
   learns its cost to go after a coast and after a sense. Their difference is the advantage of sensing, and
   the correction is trained to make the logit of p proportional to it.

4. The data. Each round records new episodes under that policy. A recorded coast also shows every earlier
   stop, so each iteration learns off-policy from all rounds. The toolkit's `Steps` does that arithmetic.

The inputs are the toolkit's `Features`. Where free keys arrive on every step, the network also has a learned
recurrent memory. `eval/hazard_clock_ablation.py` measures what each part contributes.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, logit

import sensegym
from sensegym.toolkit import (
    ALREADY,
    BATCH,
    DEFAULT_ALPHA,
    EXACT_FEATURES,
    FIRST,
    Features,
    Network,
    Recording,
    RecurrentRunner,
    Steps,
    Trainer,
    add_memory,
    check_count,
    check_level,
    crossing,
    forward_episodes,
    input_choices,
    new_network,
)

# The network's outputs follow the logits of the three outcomes. Costs to go are in senses.
LOG_ERROR = 3  # An auxiliary target, which is informative on every step.
SENSE_VALUE = 4  # The cost to go if the step senses.
CORRECTION = 5
COAST_VALUE = 6  # The cost to go if it coasts, less SENSE_VALUE and the step's own cost.
WIDTHS = (64, 32, 7)

# Policy iteration.
SHARPNESS = 3.0  # The inverse temperature of the exploration.
DISCOUNT, TRACE_DECAY = 0.97, 0.9
MAX_ROUNDS, ITERATIONS_PER_ROUND = 5, 3
MAX_STEPS = 200_000  # Recorded in one round, or sampled for one iteration.
EXPLORING_SHARE = 0.9  # Of the budget, in a recording: a longer coast also shows every shorter one.

# One iteration's training. The weights are those of the losses, relative to the hazard's.
MAX_UPDATES, LEARNING_RATE, WEIGHT_DECAY = 200, 0.01, 0.2
SENSE_VALUE_WEIGHT, COAST_VALUE_WEIGHT, POLICY_WEIGHT, RIDGE_WEIGHT = 1.5, 0.25, 0.1, 0.002

# Against overfitting. With fewer than AMPLE_EPISODES distinct episodes in a round, it makes fewer updates,
# adds noise to the inputs, and mixes in a plain clock.
AMPLE_EPISODES = 250
INPUT_NOISE = 0.3  # In each input's standard deviations.
CLOCK_WEIGHT = 0.25

# The choice between a narrow and a wide set of inputs. The wide one gains more from later rounds.
HELD_OUT_PERIOD = 6  # One episode in this many is held out.
WIDE_LOSS_FACTOR = 0.85

WATCHDOG_PERIODS = 3  # The evaluator's.
AIMED_SHARE = 0.9  # Of `alpha`, which leaves a margin for the certificate's test.
# The thresholds to certify, relative to the one that fitting expects to pass.
CERTIFIED_OFFSETS = np.r_[-30, -20, -14, -10, -7, -5, -3.5, -2.5, -1.8, -1.2:3:0.3, 3:60]


def compute_probabilities(outputs: np.ndarray) -> np.ndarray:
    odds = np.exp(outputs[:LOG_ERROR] - outputs[:LOG_ERROR].max(axis=0))
    return odds / (odds[0] + odds[FIRST] + odds[ALREADY])


def compute_hazard_gradient(steps: Steps, outputs: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The gradient of the outcome's cross-entropy, plus that of a Huber loss on the log error."""
    gradient = np.zeros_like(outputs)
    gradient[:LOG_ERROR] = compute_probabilities(outputs)
    gradient[steps.outcome[indices], np.arange(len(indices))] -= 1
    log_errors = np.log(np.fmin(steps.error[indices], 3) + 0.1)
    gradient[LOG_ERROR] = np.clip(outputs[LOG_ERROR] - log_errors, -0.5, 0.5)
    return gradient


def compute_log_loss(network: Network, steps: Steps) -> float:
    probabilities = compute_probabilities(forward_episodes(network, steps.features, steps.last))
    return -np.log(np.take_along_axis(probabilities, steps.outcome[None], 0) + 1e-9).sum()


def initialize_network(
    steps: Steps, inputs: dict[str, Any], input_noise: float, generator: np.random.Generator
) -> Network:
    """A network that predicts the base rates of the outcomes."""
    network = new_network(steps.features, WIDTHS, generator)
    if input_noise:
        network["jitter"] = np.full_like(network["mean"], input_noise)
        network["jitter"][EXACT_FEATURES, :] = 0
    if "free_residual_size" in inputs:  # Only free keys bring new evidence between senses.
        network = add_memory(network, generator)
    _, biases, _ = network["layers"][-1]
    biases[:LOG_ERROR] = np.log(np.bincount(steps.outcome, minlength=LOG_ERROR) + 1)
    return network


def estimate_myopic_price(threshold: float, mean_cost: float, budget: float) -> float:
    """A first price of a sense, from the excess of the myopic rule's stopping cost over its mean cost."""
    return 0.7 * max(math.exp(threshold / SHARPNESS) - mean_cost, mean_cost, 1e-3) / budget


def extract_steps(inputs: dict[str, Any], recording: Recording, sense_probability: float = 0.0) -> Steps:
    return Steps.of(recording, Features(inputs, recording.running.shape[1]), sense_probability)


@sensegym.register_scheduler("hazard-clock")
class HazardClock(sensegym.CertifiedClock):
    """Learns how likely a violation is on the coming step, and senses when coasting on would cost more.

    It brings no weights and no code for any one task: a small network learns from the fitting episodes.

    Args:
        alpha: The level at which it is certified when no budget is given.
        rounds: Rounds of policy iteration, each of which plays as many new episodes as the first recording.
            By default there are 5, or on a replay about one for every 50 distinct recordings, up to 5.
    """

    inputs: dict[str, Any]
    network: Network
    level: float  # The threshold at which the fitted policy is expected to spend its budget.
    penalty = 0.0  # What a violated interval costs beside its steps, where a certificate limits both shares.

    def __init__(self, alpha: float = DEFAULT_ALPHA, rounds: int | None = None) -> None:
        self.alpha = check_level("alpha", alpha)
        self.rounds = rounds if rounds is None else check_count("rounds", rounds, least=0)
        self.trust = 1.0  # The weight of the correction.
        self.steadiness = 0.0  # The weight of log(age), which regularizes a fit on few episodes.
        self.explores = False

    # The policy.

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            self._features = Features(self.inputs, len(mask))
            self._runner = RecurrentRunner(self.network, len(mask))
        self._features.reset(mask)
        self._runner.reset(mask)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        age = obs["age"][:, 0]
        urgency = self._compute_urgency(self._runner(self._features(obs)), age)
        if self.explores:
            return self._apply_watchdog(urgency, age) + logit(self.random().clip(1e-9))
        return urgency

    def _compute_cost(self, outputs: np.ndarray, age: np.ndarray) -> np.ndarray:
        probabilities = compute_probabilities(outputs)
        return probabilities[ALREADY] + (age + 1 + self.penalty) * probabilities[FIRST]

    def _compute_urgency(self, outputs: np.ndarray, age: np.ndarray) -> np.ndarray:
        return (
            SHARPNESS * np.log(self._compute_cost(outputs, age) + 1e-6)
            + self.trust * outputs[CORRECTION]
            + self.steadiness * np.log(age * self.budget)
        )

    def _apply_watchdog(self, urgency: np.ndarray, age: np.ndarray) -> np.ndarray:
        return np.where(age * self.budget >= WATCHDOG_PERIODS, 1e3, urgency)

    def _replay_urgency(self, steps: Steps) -> np.ndarray:
        outputs = forward_episodes(self.network, steps.features, steps.last)
        return self._apply_watchdog(self._compute_urgency(outputs, steps.age), steps.age)

    # Fitting.

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        generator = np.random.default_rng(0)
        episode_count = min(data.episodes, MAX_STEPS // (data.episode_steps or 1) + 1)
        recording = data.rollout(episodes=episode_count)
        distinct_count = len(np.unique(recording.episodes.clusters)) * data.episodes // episode_count
        data_share = min(distinct_count / AMPLE_EPISODES, 1)
        update_count = int(max(data_share, 0.5) * MAX_UPDATES)
        round_count = self.rounds
        if round_count is None:  # A replay has no new episodes for later rounds to learn from.
            round_count = round(data_share * MAX_ROUNDS) if data.replays else MAX_ROUNDS
        self.budget, self.level, self.penalty = data.budget, 0.0, 0.0
        self.steadiness = CLOCK_WEIGHT / data_share if data_share < 1 else 0.0
        trainer, buffer = self._fit_hazard(data, recording, 3 * update_count // 2, data_share < 1, generator)

        alpha = self.alpha if budget is None else data.alpha
        # `buffer` holds all rounds. Thresholds are estimated on `latest`, a sample of the last one.
        latest, price = buffer.some(MAX_STEPS // 4, generator), None
        for round_index in range(round_count):
            latest = self._record_round(data, episode_count, latest)
            buffer, latest = buffer.joined(latest), latest.some(MAX_STEPS // 4, generator)
            if alpha is not None:
                self._adapt_to_certificate(latest, alpha)
                data.budget = self.budget
            for iteration in range(ITERATIONS_PER_ROUND):
                progress = (round_index + iteration / ITERATIONS_PER_ROUND) / round_count
                steps = buffer.some(MAX_STEPS, generator)
                threshold = latest.level(self._replay_urgency(latest), self.budget)
                gradient, price = self._evaluate_policy(steps, threshold, price)
                trainer.train(
                    steps.features, gradient, update_count, LEARNING_RATE * (1 - progress), steps.last
                )
        if round_count:
            self.level = latest.level(self._replay_urgency(latest), self.budget)

    def propose_inputs(
        self, sample: sensegym.Observation, data: sensegym.FittingData
    ) -> list[dict[str, Any]]:
        """The candidate settings of `Features`, given a `sample` of recorded observations."""
        horizon, delay = data.knowledge.get("horizon"), data.knowledge.get("delay", 0)
        return input_choices(sample, data.episode_steps, horizon, delay=delay)

    def _fit_hazard(
        self,
        data: sensegym.FittingData,
        recording: Recording,
        update_count: int,
        is_scarce: bool,
        generator: np.random.Generator,
    ) -> tuple[Trainer, Steps]:
        """Set `inputs` and `network` to the candidate that best predicts held-out episodes."""
        sample = {key: values[recording.running] for key, values in recording.obs.items()}
        _, clusters = np.unique(recording.episodes.clusters, return_inverse=True)
        held_out = np.repeat(clusters % HELD_OUT_PERIOD == 1, recording.running.sum(axis=0))
        input_noise = 0.0
        if is_scarce or data.replays:  # It grows as the recording shrinks below a tenth of MAX_STEPS.
            input_noise = INPUT_NOISE * math.sqrt(max(0.1 * MAX_STEPS / len(held_out), 1))
        candidates = []
        for inputs in self.propose_inputs(sample, data):
            steps = extract_steps(inputs, recording, data.budget)
            training = steps.select(~held_out)
            network = initialize_network(training, inputs, input_noise, generator)
            trainer = Trainer(network, generator, BATCH if is_scarce else 2 * BATCH, WEIGHT_DECAY)
            gradient = functools.partial(compute_hazard_gradient, training)
            trainer.train(training.features, gradient, update_count, LEARNING_RATE, training.last)
            loss = compute_log_loss(network, steps.select(held_out))
            if "innovations" in inputs:
                loss *= WIDE_LOSS_FACTOR
            candidates.append((loss, inputs, trainer, steps))
        _, self.inputs, trainer, steps = min(candidates, key=lambda candidate: candidate[0])
        self.network = trainer.network
        return trainer, steps

    def _record_round(self, data: sensegym.FittingData, episode_count: int, latest: Steps) -> Steps:
        """Play the noisy policy. `played` keeps its probabilities of a sense, for off-policy weights."""
        explorer = copy.copy(self)
        explorer.explores = True
        explorer.threshold = latest.level(self._replay_urgency(latest), EXPLORING_SHARE * self.budget)
        steps = extract_steps(self.inputs, data.rollout(explorer, episode_count))
        return steps._replace(played=expit(self._replay_urgency(steps) - explorer.threshold))

    def _evaluate_policy(self, steps: Steps, threshold: float, price: float | None) -> tuple[Callable, float]:
        """Evaluate the noisy policy at `threshold`, where a sense costs `price` violated steps.

        Returns the gradient of the loss that improves the policy, and a better estimate of the price.
        """
        outputs = forward_episodes(self.network, steps.features, steps.last)
        logits = self._apply_watchdog(self._compute_urgency(outputs, steps.age), steps.age) - threshold
        probabilities, costs = expit(logits), self._compute_cost(outputs, steps.age)
        mean_cost = steps.per_step(probabilities, costs)  # The policy's expected weighted ICV.
        has_values = price is not None  # The first iteration learns only the costs to go.
        if price is None:
            price = estimate_myopic_price(threshold, mean_cost, self.budget)

        # In units of one sense, a step costs `cost_rate` on average. A cost to go sums the excess over that.
        # It is backed up from the expected costs, which are far less noisy than the violations.
        costs, cost_rate = costs / price, mean_cost / price + self.budget
        values = outputs[SENSE_VALUE], outputs[SENSE_VALUE] + outputs[COAST_VALUE] + costs
        step_costs = np.where(steps.sensed, 1, costs) - cost_rate
        returns, advantages = steps.backed_up(probabilities, step_costs, *values, DISCOUNT, TRACE_DECAY)

        # A logit matters as far as the policy reaches its step, and the sigmoid's slope there is p (1 - p).
        # Its target is proportional to the advantage. Both are centered, since the threshold absorbs a shift.
        weights = steps.reach(probabilities) * probabilities * (1 - probabilities) + 1e-12
        mean_advantage = float(np.average(advantages, weights=weights))
        target_logits = np.clip((advantages - mean_advantage) * SHARPNESS / cost_rate, -30, 30)
        corrections = outputs[CORRECTION] + target_logits - logits + np.average(logits, weights=weights)

        def compute_gradient(outputs: np.ndarray, indices: np.ndarray) -> np.ndarray:
            """The hazard's gradient, a Huber loss's on the recorded choice's value, and the correction's."""
            gradient, sensed = compute_hazard_gradient(steps, outputs, indices), steps.sensed[indices]
            value = outputs[SENSE_VALUE] + ~sensed * (outputs[COAST_VALUE] + costs[indices])
            value_error = np.clip(value - returns[indices], -2, 2)
            gradient[SENSE_VALUE] = SENSE_VALUE_WEIGHT * value_error * sensed
            gradient[COAST_VALUE] = COAST_VALUE_WEIGHT * value_error * ~sensed
            policy_error = has_values * weights[indices] * (outputs[CORRECTION] - corrections[indices])
            gradient[CORRECTION] = POLICY_WEIGHT * policy_error + RIDGE_WEIGHT * outputs[CORRECTION]
            return gradient

        if has_values:  # At the right price, the mean advantage is zero. Take a damped step towards that.
            price *= math.exp(np.clip(0.5 * mean_advantage / cost_rate, -0.3, 0.3))
        return compute_gradient, price

    # Certificates.

    def _adapt_to_certificate(self, steps: Steps, alpha: float) -> None:
        """Set `budget` to about the least that would pass, and `penalty` to make the two ICVs equal."""
        urgency = self._replay_urgency(steps)
        # The highest threshold at which the weighted ICV and the ICV both stay below the aim.
        threshold = crossing(lambda value: max(steps.shares(urgency > value)) < AIMED_SHARE * alpha, urgency)
        self.budget = steps.budget(urgency > threshold)
        weighted_icv, icv = steps.shares(steps.played)
        imbalance = math.log((icv + alpha / 10) / (weighted_icv + alpha / 10))
        self.penalty = max(self.penalty + 1.5 * imbalance / self.budget, 0.0)

    def certify(self, data: sensegym.FittingData) -> float:
        return data.certified_level(self, self.level + CERTIFIED_OFFSETS)
