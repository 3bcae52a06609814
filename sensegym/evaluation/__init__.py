"""Rollouts, budget matching and scoring."""
