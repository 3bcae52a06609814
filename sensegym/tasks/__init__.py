"""The shipped tasks, registered by name so that none is imported before it is used."""

from sensegym.core.registry import register_task

register_task(
    "SenseGym/PushT-Coast-v0",
    "sensegym.tasks.pusht:PushT",
    "Push-T with a hidden centre of gravity and rare bumps",
)
register_task(
    "SenseGym/PushTLatent-Coast-v0",
    "sensegym.tasks.pusht_latent:PushTLatent",
    "Push-T, coasting on a learned model",
)
register_task(
    "SenseGym/PushTPixels-Coast-v0",
    "sensegym.tasks.pusht_pixels:PushTPixels",
    "Push-T from images, coasting on a self-supervised model",
)
register_task(
    "SenseGym/Switch-Coast-v0",
    "sensegym.tasks.switch:Switch",
    "A noisy cue warns that the error may start to grow fast",
    optimum="sensegym.tasks.switch_optimum:bayes_frontier",
)
register_task(
    "SenseGym/HazardTrack-Coast-v0",
    "sensegym.tasks.hazard_track:HazardTrack",
    "A cart on a mapped track of hazards and changing roughness",
)
register_task(
    "SenseGym/VNJEPA-Coast-v0",
    "sensegym.tasks.vnjepa:VNJEPA",
    "A tossed cube, predicted by a learned latent model",
)
register_task(
    "SenseGym/HalfCheetah-Coast-v0",
    "sensegym.tasks.mujoco.tasks:half_cheetah",
    "A running robot on a learned ensemble, whose motors may weaken",
)
register_task(
    "SenseGym/Hopper-Coast-v0",
    "sensegym.tasks.mujoco.tasks:hopper",
    "A hopping robot on a learned ensemble, whose motors may weaken",
)
register_task(
    "SenseGym/Navigation-Coast-v0",
    "sensegym.tasks.navigation:navigation",
    "A wheeled robot with a Kalman filter, a late position fix and hidden wheel slip",
)
register_task(
    "SenseGym/HazardCart-Coast-v0",
    "sensegym.tasks.hazard_cart:HazardCart",
    "A cart that must sense one hazard in time to brake",
)
register_task(
    "SenseGym/Linear-Coast-v0",
    "sensegym.tasks.linear:Linear",
    "A linear system whose errors have closed forms",
)
register_task(
    "SenseGym/Trace-Coast-v0",
    "sensegym.tasks.trace:make_trace_world",
    "Replay of your own model's traces, given as path=",
)
register_task(
    "SenseGym/PushTChunks-Coast-v0",
    "sensegym.tasks.pusht_chunks.task:PushTChunks",
    "Push-T driven by a trained chunking policy, whose calls are paid",
    cost=0.01,
)
register_task(
    "SenseGym/PushT-Control-v0",
    "sensegym.tasks.pusht_control:PushTControl",
    "Push-T where the agent pushes, and chooses when to sense",
    cost=0.1,
)
