"""The `sensegym` command on a small protocol and an empty leaderboard, so that its examples take seconds."""

from pathlib import Path

from sensegym.board import entry
from sensegym.cli.main import main
from sensegym.evaluation import protocol

SMALL = """
version = 0
seed = 101
alpha = 0.1

[tasks."SenseGym/VNJEPA-Coast-v0"]
budgets = [0.15, 0.25]
episodes = { full = 40, quick = 20, certificate = 40 }
calibration_episodes = { full = 40, quick = 20, certificate = 100 }
"""

if __name__ == "__main__":
    vars(protocol)["load_protocol"] = lambda full=True: protocol.parse_protocol(SMALL, full)
    entry.BUNDLED_ENTRIES = Path("leaderboard/entries")
    main()
