"""Recorded coasting errors: the file format, how to record one, and its replay."""
