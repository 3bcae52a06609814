"""Score a scheduler and write its entry: `python leaderboard/submit.py my_scheduler.py`."""

import sys

from sensegym.cli.main import main

if __name__ == "__main__":
    main(["submit", *sys.argv[1:]])
