"""The scheduler interface, its registry and frozen sensing policies."""
