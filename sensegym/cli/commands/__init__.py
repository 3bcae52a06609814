"""One module per command. Its `command` function is the command, and imports what it needs when run."""
