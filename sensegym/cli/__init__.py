"""The `sensegym` command."""
