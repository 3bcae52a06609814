"""Plain tables and figures, for any command to fill."""
