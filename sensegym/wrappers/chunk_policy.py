"""Call a user's chunking policy as it is declared, and check the chunks that it returns."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.errors import SenseGymError, check_count
from sensegym.models.layout import ARRAY_SPACES
from sensegym.models.nested import count_rows, is_finite, take_rows, to_array
from sensegym.models.user_function import ModuleCaller, get_declaration, get_owner, is_torch_module
from sensegym.wrappers.lerobot import LeRobotPolicy

LEROBOT_NOTE = "The policy was given a LeRobot batch. If it takes an observation, pass its method itself."


def _convert_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_tensors(item) for item in value]
    return to_array(value)


def _get_integer_bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def _check_discrete_samples(samples: np.ndarray, action_count: int) -> None:
    """Refuse one row's (samples, H) chunks if they look like H actions, as columns or one-hot vectors."""
    is_one_hot = (
        samples.shape[1] == action_count and np.isin(samples, (0, 1)).all() and (samples.sum(1) == 1).all()
    )
    if len(samples) > 1 and (is_one_hot or samples.shape[1] == 1):
        raise SenseGymError(
            f"a chunk of shape {samples.shape} could be {len(samples)} samples, or that many "
            f"{'one-hot ' if is_one_hot else ''}actions: return the actions' numbers, with shape (H,)"
        )


class ChunkPolicy:
    """A function from a batch of observations to actions of shape (rows, samples, H, *action shape).

    Attributes:
        owner: The object whose `reset`, if it has one, starts an episode. None for a LeRobot policy, whose
            calls are independent.
        batched: Whether a call may have more than one row.
        uses_previous_chunk: Whether the policy also takes the unplayed actions and the delay.
        history: The number of consecutive observations that a call reads.
    """

    def __init__(self, policy: Any, space: spaces.Space, history: int | None, batched: bool) -> None:
        """`batched` is the default for a policy that declares nothing."""
        if not isinstance(space, ARRAY_SPACES):
            raise SenseGymError(f"a chunk is an array, so the actions cannot be {space}")
        if hasattr(policy, "predict_action_chunk"):
            policy = LeRobotPolicy(policy)
        if isinstance(policy, type) or not callable(policy):
            raise SenseGymError(f"policy must be a function (observation) -> chunk, got {policy!r:.200}")
        self.source, self.space = policy, space
        self.uses_previous_chunk = get_declaration(policy, "uses_previous_chunk", False)
        if isinstance(policy, LeRobotPolicy):
            if history not in (None, policy.history):
                raise SenseGymError(f"history is {history}, but n_obs_steps is {policy.history}")
            self.owner, self.batched, self.history = None, True, policy.history
            self._function: Any = policy.predict_batch
        else:
            self.owner, self.batched = get_owner(policy), get_declaration(policy, "batched", batched)
            self.history = 1 if history is None else check_count("history", history)
            self._function = ModuleCaller(policy) if is_torch_module(self.owner) else policy

    def __call__(self, observations: Any, previous_actions: np.ndarray | None, delay: int) -> np.ndarray:
        row_count = count_rows(observations)
        if not self.batched:
            observations, previous_actions = take_rows((observations, previous_actions), 0)
        try:
            if self.uses_previous_chunk:
                result = self._function(observations, previous_actions, delay)
            else:
                result = self._function(observations)
        except SenseGymError:
            raise
        except Exception as error:
            error.add_note(self._describe_call(row_count))
            raise
        return self._convert_dtype(self._read_chunks(result, row_count))

    def _describe_call(self, row_count: int) -> str:
        if isinstance(self.source, LeRobotPolicy):
            return LEROBOT_NOTE
        observations = f"a batch of {row_count} observations" if self.batched else "one observation"
        return (
            f"SenseGym called the policy with {observations}. A policy may declare batched = "
            f"{not self.batched}, and uses_previous_chunk = {not self.uses_previous_chunk}."
        )

    def _make_shape_error(self, row_count: int, actual: object) -> SenseGymError:
        rows, chunk = [row_count] if self.batched else [], ["H", *(self.space.shape or ())]
        shapes = f"{(*rows, *chunk)} or {(*rows, 'samples', *chunk)}".replace("'", "")
        if self.batched:
            return SenseGymError(
                f"the policy got {row_count} rows, and must return shape {shapes}, got {actual}; a policy "
                "that takes one observation sets batched = False"
            )
        return SenseGymError(f"the policy must return a chunk of shape {shapes}, got {actual}")

    def _read_chunks(self, result: Any, row_count: int) -> np.ndarray:
        try:
            array = np.asarray(_convert_tensors(result))
        except ValueError as error:
            raise self._make_shape_error(row_count, f"a ragged {type(result).__name__}") from error
        if array.dtype.kind not in "fiub":
            raise self._make_shape_error(row_count, f"{type(result).__name__} in place of numbers")
        chunks, action_shape = array if self.batched else array[np.newaxis], self.space.shape or ()
        if chunks.ndim == len(action_shape) + 2:
            chunks = chunks[:, np.newaxis]
        is_valid = chunks.ndim == len(action_shape) + 3 and chunks.shape[3:] == action_shape
        if not is_valid or len(chunks) != row_count or not chunks.size:
            raise self._make_shape_error(row_count, array.shape)
        if not is_finite(chunks):
            raise SenseGymError("the policy returned a chunk with NaN or infinity in it")
        if isinstance(self.space, spaces.Discrete):
            _check_discrete_samples(chunks[0], int(self.space.n))
        return chunks

    def _convert_dtype(self, chunks: np.ndarray) -> np.ndarray:
        converted = chunks.astype(self.space.dtype)
        if converted.dtype.kind != "f":
            low, high = _get_integer_bounds(self.space)
            is_invalid = (converted != chunks) | (converted < low) | (converted > high)
            if is_invalid.any():
                action = chunks[*np.argwhere(is_invalid)[0, :3]]
                raise SenseGymError(f"the policy's actions must be in {self.space}, got {action.tolist()}")
        return converted
