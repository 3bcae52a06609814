"""A user's own schedulers, whose policies are among the released files."""

import numpy as np

import sensegym


class Coin(sensegym.Scheduler):
    def urgency(self, obs):
        return self.random()


class Early(sensegym.Scheduler):
    """Spends its whole budget at the start, and then coasts to the end."""

    def urgency(self, obs):
        return -obs["step"][:, 0]


class Perceptron(sensegym.Scheduler):
    """Holds a torch module."""

    def __init__(self):
        import torch

        torch.manual_seed(0)
        self.network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def urgency(self, obs):
        import torch

        inputs = torch.from_numpy(np.hstack([obs["cue"], obs["residual"]]))
        return obs["age"][:, 0] * (1 + self.network(inputs).detach().numpy()[:, 0] ** 2)


def predict_damped(belief, action):
    """A user's own model, with which a certificate was made."""
    return 0.99 * belief + action
