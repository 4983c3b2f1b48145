"""A deep Q-learning agent in NumPy."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.search._pool import Array


class Network:
    """Fully connected layers with ReLU between them."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        #: Each layer's weights, and then its biases.
        self.parameters: list[Array] = []
        for inputs, outputs in itertools.pairwise(sizes):
            weights = rng.uniform(-1, 1, (inputs, outputs)) / math.sqrt(inputs)
            self.parameters += [weights, np.zeros(outputs)]

    def _layers(self, states: Array) -> list[Array]:
        values = [states]
        for at in range(0, len(self.parameters), 2):
            inputs = np.maximum(values[-1], 0) if at else states
            values[-1:] = [inputs, inputs @ self.parameters[at] + self.parameters[at + 1]]
        return values

    def __call__(self, states: Array) -> Array:
        return self._layers(states)[-1]

    def gradients(self, states: Array, actions: Array, goals: Array) -> list[Array]:
        """Return the gradient of the mean squared error of the chosen actions' values."""
        *inputs, outputs = self._layers(states)
        rows, error = np.arange(len(states)), np.zeros_like(outputs)
        error[rows, actions] = 2 * (outputs[rows, actions] - goals) / len(states)
        gradients: list[Array] = []
        for layer in reversed(range(len(inputs))):
            gradients[:0] = [inputs[layer].T @ error, error.sum(0)]
            error = error @ self.parameters[2 * layer].T * (inputs[layer] > 0)
        return gradients

    def copy_from(self, other: "Network") -> None:
        self.parameters = [parameter.copy() for parameter in other.parameters]


@dataclass(frozen=True)
class Learning:
    """An agent's settings. Counts are of that agent's own transitions."""

    hidden: Sequence[int]
    learning_rate: float
    discount: float
    batch_size: int
    memory: int
    warm_up: int
    train_every: int
    target_every: int
    epsilon_start: float
    epsilon_decay: float
    epsilon_end: float


class Agent:
    def __init__(self, width: int, actions: int, settings: Learning, seed: int) -> None:
        self._settings, self._actions = settings, actions
        self._rng = np.random.default_rng(seed)
        sizes = [width, *settings.hidden, actions]
        self.network, self.target = Network(sizes, self._rng), Network(sizes, self._rng)
        self.target.copy_from(self.network)
        self.epsilon = settings.epsilon_start
        self.memory: list[tuple[Array, int, float, Array]] = []
        self._count = self._steps = 0
        self._moments = [(np.zeros_like(p), np.zeros_like(p)) for p in self.network.parameters]

    def act(self, state: Array) -> int:
        if self._rng.random() < self.epsilon:
            return int(self._rng.integers(self._actions))
        return int(self.network(state).argmax())

    def observe(self, state: Array, action: int, reward: float, following: Array) -> None:
        settings = self._settings
        slot = self._count % settings.memory
        self.memory[slot : slot + 1] = [(state, action, reward, following)]
        self._count += 1
        if self._count > settings.warm_up and self._count % settings.train_every == 0:
            self._train()
            self.epsilon = max(settings.epsilon_end, self.epsilon * settings.epsilon_decay)
        if self._count % settings.target_every == 0:
            self.target.copy_from(self.network)

    def _train(self) -> None:
        """Take one Adam step on transitions drawn with replacement."""
        settings = self._settings
        drawn = self._rng.integers(len(self.memory), size=settings.batch_size)
        batch = zip(*(self.memory[slot] for slot in drawn), strict=True)
        states, actions, rewards, following = map(np.array, batch)
        goals = rewards + settings.discount * self.target(following).max(1)
        gradients = self.network.gradients(states, actions, goals)
        self._steps += 1
        rate = settings.learning_rate * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps)
        for parameter, gradient, (mean, square) in zip(
            self.network.parameters, gradients, self._moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
