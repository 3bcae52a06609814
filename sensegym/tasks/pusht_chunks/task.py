"""Push-T driven by the trained chunking policy, whose calls are the senses."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sensegym.models.belief_world import TrackingConfig
from sensegym.pusht.geometry import pack_poses
from sensegym.tasks.pusht_chunks.env import POSE, PushTVectorEnv
from sensegym.tasks.pusht_chunks.policy import FlowPolicy
from sensegym.worldmodel.table import corner_errors
from sensegym.wrappers.chunk_task import ChunkTaskConfig, ChunkTaskWorld

if TYPE_CHECKING:
    from PIL.Image import Image


class _IdleAfterEpisode(PushTVectorEnv):
    """Ignores a reset without seeds, so that an ended row runs no physics and keeps its last picture."""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is None:
            return self._get_observations(), {}
        return super().reset(seed=seed, options=options)


class _PoseDistance:
    """The error that `reveal=True` reports, in pixels."""

    batched = True

    def __call__(self, beliefs: np.ndarray, observations: np.ndarray) -> np.ndarray:
        return corner_errors(beliefs[:, POSE], observations[:, POSE])


class PushTChunks(ChunkTaskWorld):
    """Push-T driven by a trained flow-matching policy. A sense is a call, which returns the next 32 targets.

    The episodes are PushT-Control's, with the hidden centre of gravity, the bumps and the sensor noise. There
    is no tolerance, and so no ICV: the score is the outcome `success`. The reward is 1 on success, minus 0.01
    for each call.

    The keys are those of `Chunked`, in pixels. `belief` is the last delivered observation of
    `PushTVectorEnv`. The picture shows its T in orange.

    Args:
        delay: The steps from a call to the arrival of its chunk.
        samples: The chunks drawn per call. The first is played, and is the same for any count. Above 1, their
            spread is the key `uncertainty`.
        weights: A file that `sensegym train pusht-chunks` wrote, in place of the shipped one.
    """

    envs: PushTVectorEnv

    def __init__(
        self, num_envs: int, delay: int = 0, samples: int = 1, weights: str | Path | None = None
    ) -> None:
        config = ChunkTaskConfig(
            name="PushTChunks",
            make_envs=_IdleAfterEpisode,
            controller=FlowPolicy(samples, weights),
            tracking=TrackingConfig(None, None, _PoseDistance(), delay=delay, termination="success"),
            outcomes=(),
            max_batch_size=self.max_batch_size,
            max_episode_steps=PushTVectorEnv.max_episode_steps,
            draw=None,
        )
        super().__init__(config, num_envs)

    def draw(self, row: int) -> Image:
        from sensegym.pusht.drawing import draw_scene

        scene = self.envs.world.scenes[row].copy()
        scene["belief"] = pack_poses(self.arrays["belief"][row, POSE])
        return draw_scene(scene)
