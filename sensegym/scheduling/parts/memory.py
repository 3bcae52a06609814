"""A network's learned memory: a minimal gated recurrent unit (minGRU).

The network's "encoder" maps each step's inputs to gate logits and candidates, and

    memory[t] = gate[t] * memory[t - 1] + (1 - gate[t]) * candidate[t].

Neither depends on the memory. So all steps of a recording are encoded at once, and only that line is a loop.
"""

import numpy as np
from scipy.special import expit

from sensegym.core.compiled import kernel
from sensegym.core.network import Network, forward


@kernel
def _scan_forward(memory: np.ndarray, gates: np.ndarray, states: np.ndarray) -> None:
    length = memory.shape[1] // states.shape[1]
    for unit in range(len(memory)):
        for sequence in range(states.shape[1]):
            state = states[unit, sequence]
            for step in range(sequence * length, (sequence + 1) * length):
                state = memory[unit, step] = memory[unit, step] + gates[unit, step] * state
            states[unit, sequence] = state
            gates[unit, sequence * length] = 0


@kernel
def _scan_backward(gradient: np.ndarray, gates: np.ndarray) -> None:
    for unit in range(len(gradient)):
        for step in range(gradient.shape[1] - 1, 0, -1):
            gradient[unit, step - 1] += gates[unit, step] * gradient[unit, step]


def compute_memory(
    encoded: np.ndarray, states: np.ndarray, is_first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run the memory over equally long sequences, which follow each other in the columns of `encoded`.

    `states` has a column with the initial memory of each sequence, and is updated in place. `is_first` marks
    the steps that start an episode. Returns the memory, and the gates between adjacent columns.
    """
    logits, candidates = np.split(encoded, 2)
    gates = expit(logits)
    memory = (1 - gates) * candidates
    gates[:, is_first] = 0
    _scan_forward(memory, gates, states)
    return memory, gates


def backpropagate_memory(
    gradient: np.ndarray, encoded: np.ndarray, memory: np.ndarray, gates: np.ndarray
) -> np.ndarray:
    """From the gradient by `memory`, which is overwritten, to the gradient by `encoded`."""
    logits, candidates = np.split(encoded, 2)
    _scan_backward(gradient, gates)
    candidate_gradient = gradient * expit(-logits)
    return np.vstack([candidate_gradient * (memory - candidates), candidate_gradient])


def _forward_sequences(
    network: Network, inputs: np.ndarray, states: np.ndarray, is_first: np.ndarray
) -> np.ndarray:
    if "encoder" in network:
        memory, _ = compute_memory(forward(network["encoder"], inputs), states, is_first)
        inputs = np.vstack([inputs, memory])
    return forward(network, inputs)


def _initialize_states(network: Network, count: int) -> np.ndarray:
    width = len(network["mean"]) - len(network.get("encoder", network)["mean"])
    return np.zeros((width, count), np.float32)


class RecurrentRunner:
    """Runs a network on a batch of episodes, one step a call, and keeps its memory if it has one.

    The memory is a minimal gated recurrent unit: each number is a moving average, whose rate and input are
    learned functions of the step's inputs. Call it as `forward`, with an (inputs, rows) array.

    Args:
        network: From `new_network` or `add_memory`.
        rows: The number of episodes in a batch.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import RecurrentRunner, add_memory, new_network
        >>> generator = np.random.default_rng(0)
        >>> network = add_memory(new_network(generator.normal(size=(9, 3)), [8, 1], generator), generator)
        >>> RecurrentRunner(network, rows=4)(np.ones((3, 4))).shape
        (1, 4)
    """

    def __init__(self, network: Network, rows: int) -> None:
        self._network, self._states = network, _initialize_states(network, rows)

    def reset(self, mask: np.ndarray) -> None:
        """Clear the memory of the rows that start an episode."""
        self._states[:, mask] = 0

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return _forward_sequences(self._network, inputs, self._states, np.zeros(inputs.shape[1], bool))


def forward_episodes(network: Network, samples: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Compute the outputs that `RecurrentRunner` would have given on recorded steps.

    Args:
        network: From `new_network` or `add_memory`.
        samples: The inputs of one episode after another, with shape (steps, inputs).
        last: The mask of each episode's last step.

    Returns:
        A float32 array of shape (outputs, steps).

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import add_memory, forward_episodes, new_network
        >>> generator = np.random.default_rng(0)
        >>> samples = generator.normal(size=(6, 3))
        >>> network = add_memory(new_network(samples, [8, 1], generator), generator)
        >>> forward_episodes(network, samples, np.arange(6) % 3 == 2).shape
        (1, 6)
    """
    return _forward_sequences(network, samples.T, _initialize_states(network, 1), np.roll(last, 1))
