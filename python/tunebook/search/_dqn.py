"""A deep Q-learning agent in NumPy.

It values an action by the point that the action leads to (its *afterstate*). So one network serves
any number of actions, and what it learns of a knob's value holds whichever action brought it.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tunebook.search._pool import Array
from tunebook.search._space import Indices


class Network:
    """Fully connected layers with ReLU between them, and one output."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        #: Each layer's weights, and then its biases.
        self.parameters: list[Array] = []
        for inputs, outputs in itertools.pairwise([*sizes, 1]):
            weights = rng.uniform(-1, 1, (inputs, outputs)) / math.sqrt(inputs)
            self.parameters += [weights, np.zeros(outputs)]

    def _layers(self, states: Array) -> list[Array]:
        values = [states]
        for at in range(0, len(self.parameters), 2):
            inputs = np.maximum(values[-1], 0) if at else states
            values[-1:] = [inputs, inputs @ self.parameters[at] + self.parameters[at + 1]]
        return values

    def __call__(self, states: Array) -> Array:
        """Return the value of each row."""
        return self._layers(states)[-1][:, 0]

    def gradients(self, states: Array, goals: Array) -> list[Array]:
        """Return the gradient of the mean squared error of the rows' values."""
        *inputs, outputs = self._layers(states)
        error = 2 * (outputs - goals[:, None]) / len(states)
        gradients: list[Array] = []
        for layer in reversed(range(len(inputs))):
            gradients[:0] = [inputs[layer].T @ error, error.sum(0)]
            error = error @ self.parameters[2 * layer].T * (inputs[layer] > 0)
        return gradients

    def copy_from(self, other: "Network") -> None:
        self.parameters = [parameter.copy() for parameter in other.parameters]


@dataclass(frozen=True)
class Learning:
    """An agent's settings. ``warm_up`` counts results, and the other counts its own actions."""

    hidden: Sequence[int]
    learning_rate: float
    discount: float
    batch_size: int
    memory: int
    warm_up: int
    train_every: int
    updates: int
    target_every: int
    epsilon_start: float
    epsilon_decay: float
    epsilon_end: float


class Experience(NamedTuple):
    point: Indices
    features: Array
    #: Those of the points that one more action can lead to. None if there is none.
    following: Array | None


class Agent:
    """Chooses among points, greedily or at random, and learns from the rewards of earlier ones.

    ``rewards`` gives the reward of each of some points as things stand now. A reward is relative to
    the best so far, so one that was stored would soon overrate its point.
    """

    def __init__(
        self, width: int, settings: Learning, rewards: Callable[[list[Indices]], Array], seed: int
    ) -> None:
        self._settings, self._rewards, self._rng = settings, rewards, np.random.default_rng(seed)
        sizes = [width, *settings.hidden]
        self.network, self.target = Network(sizes, self._rng), Network(sizes, self._rng)
        self.target.copy_from(self.network)
        self.epsilon = settings.epsilon_start
        self.memory: deque[Experience] = deque(maxlen=settings.memory)
        self._seen = self._actions = self._steps = 0
        self._moments = [(np.zeros_like(p), np.zeros_like(p)) for p in self.network.parameters]

    def remember(self, experience: Experience) -> None:
        self.memory.append(experience)
        self._seen += 1

    def act(self, afterstates: Array) -> int:
        """Train if it is time to, and return the row of the chosen action."""
        settings = self._settings
        self._actions += 1
        if self._seen > settings.warm_up and self._actions % settings.train_every == 0:
            self._train()
            self.epsilon = max(settings.epsilon_end, self.epsilon * settings.epsilon_decay)
        if self._actions % settings.target_every == 0:
            self.target.copy_from(self.network)
        if self._rng.random() < self.epsilon:
            return int(self._rng.integers(len(afterstates)))
        return int(self.network(afterstates).argmax())

    def _train(self) -> None:
        settings, memory = self._settings, list(self.memory)
        rewards = self._rewards([experience.point for experience in memory])
        # On one scale, so that the learning rate suits every space and every kind of reward.
        rewards = (rewards - rewards.mean()) / (rewards.std() or 1)
        features = np.array([experience.features for experience in memory])
        for _ in range(settings.updates):
            drawn = self._rng.integers(len(memory), size=settings.batch_size)
            goals = rewards[drawn]
            if settings.discount:
                goals += settings.discount * np.array([self._future(memory[at]) for at in drawn])
            self._adam_step(self.network.gradients(features[drawn], goals))

    def _future(self, experience: Experience) -> float:
        following = experience.following
        return 0.0 if following is None else float(self.target(following).max())

    def _adam_step(self, gradients: list[Array]) -> None:
        settings = self._settings
        self._steps += 1
        rate = settings.learning_rate * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps)
        for parameter, gradient, (mean, square) in zip(
            self.network.parameters, gradients, self._moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
