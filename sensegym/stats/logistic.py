"""Logistic regression with a ridge penalty of 1."""

import numpy as np
from scipy.special import expit

NEWTON_STEPS = 25


def fit_logistic(features: np.ndarray, labels: np.ndarray, start: np.ndarray, precision: float) -> np.ndarray:
    """Newton steps from `start`, each halved until it helps. It ends once one gains under `precision`."""

    def loss(weights: np.ndarray) -> float:
        scores = features @ weights
        softplus = np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores)))
        return softplus.sum() - scores @ labels + weights @ weights / 2

    weights, current = start, loss(start)
    for _ in range(NEWTON_STEPS):
        chances = expit(features @ weights)
        gradient = (chances - labels) @ features + weights
        scaled = features * np.sqrt(chances * (1 - chances))[:, None]
        step = np.linalg.solve(scaled.T @ scaled + np.eye(len(weights)), gradient)
        if gradient @ step < precision:
            break
        while (lower := loss(weights - step)) > current:
            step /= 2
        weights, current = weights - step, lower
    return weights
