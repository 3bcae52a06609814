nav:
  - index.md
  - tasks.md
  - schedulers.md
  - commands.md
  - scoring.md
  - writing.md
  - entries.md
  - own-tasks.md
  - wrappers.md
  - certifying.md
  - sb3.md
  - toolkit.md
  - parts.md
append_unmatched: true
