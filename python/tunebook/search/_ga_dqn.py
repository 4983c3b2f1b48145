"""GA-DQN: a genetic algorithm whose cuts and mutations two Q-networks choose.

After Luke Hutton's ga-dqn-tuner. Its settings suit thousands of trials, and are reached here at
2,000; smaller budgets scale them down, so that the agents learn within the run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from tunebook.search._dqn import Agent, Learning
from tunebook.search._genetic import Evolving
from tunebook.search._pool import Array
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import require

REWARDS = ("R1", "R2", "R3")
_ATTEMPTS = 30


def reward_for(kind: str, speed: float, best: float, recent: float, first: float) -> float:
    """Reward a child, given the best fitness before it, the last phase's mean and the first's."""
    if kind == "R1":
        return speed - first
    if speed > 0 and speed >= best:
        return speed if kind == "R2" else 5 * speed
    if kind == "R2":
        return 0.0
    return speed if speed > recent else speed - recent


@dataclass(frozen=True)
class _Step:
    agent: Agent
    state: Array
    action: int
    following: Array


class GaDqn(Evolving):
    def __init__(
        self,
        knobs: Knobs,
        *,
        elites: int = 3,
        pressure: float | None = None,
        reward: str = "R3",
        learn: bool = True,
        hidden: Sequence[int] = (256, 64),
        learning_rate: float = 1e-3,
        discount: float = 0.95,
        batch_size: int = 64,
        memory: int | None = None,
        warm_up: int | None = None,
        train_every: int | None = None,
        target_every: int | None = None,
        epsilon_start: float = 1.0,
        epsilon_decay: float | None = None,
        epsilon_end: float = 0.1,
        **common: Any,
    ) -> None:
        if reward not in REWARDS:
            raise ValueError(f"reward must be one of {', '.join(REWARDS)}, not {reward!r}")
        require(0, elites=elites, pressure=pressure, learning_rate=learning_rate, warm_up=warm_up)
        require(0, 1, discount=discount, epsilon_decay=epsilon_decay)
        require(0, 1, epsilon_start=epsilon_start, epsilon_end=epsilon_end)
        require(1, batch_size=batch_size, memory=memory, hidden=min(hidden, default=1))
        require(1, train_every=train_every, target_every=target_every)
        super().__init__(knobs, **common)
        scale = min(1, self._horizon / 2000)
        train_every = train_every or math.ceil(4 * scale)
        # Each agent makes half the children, and should be greedy for the last third of them.
        steps = max(1, self._horizon / 3 / train_every)
        settings = Learning(
            hidden=hidden,
            learning_rate=learning_rate,
            discount=discount,
            batch_size=batch_size,
            memory=memory or math.ceil(self._horizon / 2),
            warm_up=math.ceil(100 * scale) if warm_up is None else warm_up,
            train_every=train_every,
            target_every=target_every or math.ceil(200 * scale),
            epsilon_start=epsilon_start if learn else 1.0,
            epsilon_decay=min(0.99, 0.1 ** (1 / steps)) if epsilon_decay is None else epsilon_decay,
            epsilon_end=epsilon_end,
        )
        self._elite_count, self._reward, self._learns = elites, reward, learn
        #: The power of its fitness that gives a parent's odds. A short run must choose harder.
        self._pressure = min(8, scale**-0.7) if pressure is None else pressure
        width, seeds = max(1, len(self._genes)), [self._rng.getrandbits(32) for _ in range(2)]
        self._crossing = Agent(2 * width, max(1, width - 1), settings, seeds[0])
        self._mutating = Agent(width, width + 1, settings, seeds[1])
        self._population: list[Indices] = []
        self._odds: list[float] = []
        self._first: list[Indices] = []
        self._previous: list[Indices] = []
        self._children: list[Indices] = []
        self._is_crossing = False
        self._steps: dict[Indices, _Step] = {}
        self._leader: Indices | None = None

    def _propose(self) -> Indices | None:
        if not self._population and len(self._results) + len(self._pending) < self._size:
            return self._at_random()
        if len(self._children) == len(self._population):
            if self._pending:
                return None  # the next phase needs the whole of this one
            self._begin_phase()
        child = self._cross() if self._is_crossing else self._mutate()
        if child is not None:
            self._children.append(child)
        return child

    def _begin_phase(self) -> None:
        speeds = self._fitness()
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        self._previous = self._children or ranked[: self._size]
        self._first, self._leader = self._first or self._previous, ranked[0]
        # Elites take the places of the weakest, so the population keeps its size.
        members = dict.fromkeys([*ranked[: self._elite_count], *self._previous])
        self._population = sorted(members, key=speeds.__getitem__, reverse=True)[: self._size]
        self._odds = [speeds[member] ** self._pressure + 1e-8 for member in self._population]
        self._is_crossing = not self._is_crossing and len(self._genes) > 1
        self._children = []

    def _scaled(self, point: Indices) -> Array:
        return np.array([point[knob] / self._space.lengths[knob] for knob in self._genes])

    def _cross(self) -> Indices | None:
        first, second = self._parents(self._population, self._odds)
        state = np.concatenate([self._scaled(first), self._scaled(second)])
        action = self._crossing.act(state)
        cut = self._genes[action + 1]
        child = self._claimed_near(first[:cut] + second[cut:])
        if child is not None:
            following = np.concatenate([self._scaled(child), np.zeros(len(self._genes))])
            self._steps[child] = _Step(self._crossing, state, action, following)
        return child

    def _mutate(self) -> Indices | None:
        parent = self._population[len(self._children)]
        state = self._scaled(parent)
        action = self._mutating.act(state)
        for _ in range(_ATTEMPTS):
            # Action 0 keeps the parent, which has been measured, so it leaves the knob to chance.
            gene = action - 1 if action else self._rng.randrange(len(self._genes))
            if self._claim(child := self._redrawn(parent, self._genes[gene])):
                taken = gene + 1 if action else 0
                self._steps[child] = _Step(self._mutating, state, taken, self._scaled(child))
                return child
            action = action and self._rng.randint(1, len(self._genes))
        return self._claimed_near(parent)

    def _learn(self, succeeded: list[Indices]) -> None:
        told = [child for child in self._steps if child in self._results]
        if not told or self._leader is None:
            return
        speeds = self._fitness()
        best = speeds[self._leader]
        means = [fmean(map(speeds.__getitem__, group)) for group in (self._previous, self._first)]
        for child in told:
            step = self._steps.pop(child)
            if self._learns:
                gain = reward_for(self._reward, speeds[child], best, *means)
                step.agent.observe(step.state, step.action, gain, step.following)
        self._leader = max([self._leader, *told], key=speeds.__getitem__)
