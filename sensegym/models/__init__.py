"""A user's model and controller: how they are called, and the one tracker of the belief."""
