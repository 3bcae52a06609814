nav:
  - Overview: index.md
  - Envs and models: [envs.md, wrappers.md, models.md, sensors.md, sweeps.md, chunks.md, lerobot.md]
  - Schedulers: [schedulers.md, scoring.md, baselines.md, learning.md, leaderboard.md]
  - Your own logs: [certify.md, logs.md, online.md, traces.md]
  - The shipped tasks: [pusht.md, control.md, world-model.md, audit.md, vn-jepa.md, navigation.md]
  - glob: "*.md"
    ignore_no_matches: true
