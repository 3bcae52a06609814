"""Gymnasium's HalfCheetah and Hopper in batches, each with a controller and a learned ensemble."""
