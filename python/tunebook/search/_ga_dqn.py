"""GA-DQN: a genetic algorithm whose cuts and mutations two Q-networks choose.

After Luke Hutton's ga-dqn-tuner, whose settings suit thousands of trials. The phases and rewards
are the original's. As published, the agents did no better than chance within a hundred trials, so
ours differ:

- A network values the child that an action would give, and not the action's number. It sees each
  knob's value by its order and by itself.
- A mutation's action is a knob together with its new value. Only actions that give a new, allowed
  child are offered, and parents with no such cut are mutated.
- Both agents learn from every result, and not only from their own children.
- Rewards are worked out anew for each training, against the present best, and put on one scale.
- With no start given, a run of under 2,000 trials draws twice its first population, and keeps the
  better half.
- The discount is 0, the networks are smaller, and exploration fades sooner.
"""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from tunebook.search._dqn import Agent, Experience, Learning
from tunebook.search._genetic import Evolving
from tunebook.search._pool import Array, Encoder
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import require

REWARDS = ("R1", "R2", "R3")
# The most values of one knob that an agent chooses among.
_MOST_VALUES = 16


def reward_for(kind: str, speed: float, best: float, recent: float, first: float) -> float:
    """Reward a fitness, given the best one, the last phase's mean and the first phase's."""
    if kind == "R1":
        return speed - first
    if speed > 0 and speed >= best:
        return speed if kind == "R2" else 5 * speed
    if kind == "R2":
        return 0.0
    return speed if speed > recent else speed - recent


class GaDqn(Evolving):
    """Alternates a phase of crossovers with one of mutations. Each makes one population."""

    _GENERATIONS = 8

    def __init__(
        self,
        knobs: Knobs,
        *,
        elites: int = 3,
        pressure: float | None = None,
        reward: str = "R3",
        learn: bool = True,
        hidden: Sequence[int] = (64,),
        learning_rate: float = 1e-2,
        discount: float = 0.0,
        batch_size: int = 32,
        memory: int | None = None,
        warm_up: int | None = None,
        train_every: int | None = None,
        updates: int = 4,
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
        require(1, train_every=train_every, target_every=target_every, updates=updates)
        super().__init__(knobs, **common)
        scale = min(1, self._horizon / 2000)
        train_every = train_every or math.ceil(4 * scale)
        # Each agent makes half the children, and should be greedy after a tenth of them.
        steps = max(1, self._horizon / 20 / train_every)
        settings = Learning(
            hidden=hidden,
            learning_rate=learning_rate,
            discount=discount,
            batch_size=batch_size,
            memory=memory or self._horizon,
            warm_up=math.ceil(100 * scale) if warm_up is None else warm_up,
            train_every=train_every,
            updates=updates,
            target_every=target_every or math.ceil(200 * scale),
            epsilon_start=epsilon_start,
            epsilon_decay=min(0.99, 0.1 ** (1 / steps)) if epsilon_decay is None else epsilon_decay,
            epsilon_end=epsilon_end,
        )
        self._elite_count, self._reward, self._learns = elites, reward, learn
        #: The power of its fitness that gives a parent's odds. A short run must choose harder.
        self._pressure = min(8, scale**-0.45) if pressure is None else pressure
        self._encoder, self._discount = Encoder(self._space), discount
        width = max(1, len(self._encoder.aspects))
        self._crossing, self._mutating = (
            Agent(width, settings, self._rewards, self._rng.getrandbits(32)) for _ in range(2)
        )
        # A small first population of random points may hold no good value of a knob. So with no
        # start given, a short run takes the better half of twice as many.
        self._opening = self._size if self._starts or scale == 1 else 2 * self._size
        self._population: list[Indices] = []
        self._odds: list[float] = []
        #: The first population, the last phase's children, and this phase's so far.
        self._first: list[Indices] = []
        self._previous: list[Indices] = []
        self._children: list[Indices] = []
        self._is_crossing = False
        self._remembered = 0

    def _propose(self) -> Indices | None:
        if not self._population and len(self._results) + len(self._pending) < self._opening:
            return self._at_random()
        if len(self._children) == len(self._population):
            if self._pending:
                return None  # the next phase needs the whole of this one
            self._begin_phase()
        if self._is_crossing:
            child = self._cross(*self._parents(self._population, self._odds))
        else:
            child = self._mutate(self._population[len(self._children)])
        if child is not None:
            self._children.append(child)
        return child

    def _begin_phase(self) -> None:
        speeds = self._fitness()
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        self._previous = self._children or ranked[: self._size]
        self._first = self._first or self._previous
        # Elites take the places of the weakest, so the population keeps its size.
        members = dict.fromkeys([*ranked[: self._elite_count], *self._previous])
        self._population = sorted(members, key=speeds.__getitem__, reverse=True)[: self._size]
        self._odds = [speeds[member] ** self._pressure + 1e-8 for member in self._population]
        self._is_crossing = not self._is_crossing and len(self._genes) > 1
        self._children = []

    def _cross(self, first: Indices, second: Indices) -> Indices | None:
        """An action is a cut. Parents so alike that no cut gives a new child are mutated."""
        children = dict.fromkeys(first[:cut] + second[cut:] for cut in self._genes[1:])
        child = self._choose(self._crossing, [[one] for one in children if self._is_open(one)])
        return child or self._mutate(first)

    def _mutate(self, parent: Indices) -> Indices | None:
        """An action is a knob and its new value."""
        return self._choose(self._mutating, self._mutations(parent)) or self._claimed_near(parent)

    def _mutations(self, parent: Indices) -> list[list[Indices]]:
        """Return the new children that each knob can give, for the knobs that can give any."""
        by_knob = []
        for knob in self._genes:
            length = self._space.lengths[knob]
            values = self._rng.sample(range(length), min(length, _MOST_VALUES))
            changed = ((*parent[:knob], value, *parent[knob + 1 :]) for value in values)
            if children := list(filter(self._is_open, changed)):
                by_knob.append(children)
        return by_knob

    def _is_open(self, point: Indices) -> bool:
        return point not in self._results and point not in self._pending and self._permits(point)

    def _choose(self, agent: Agent, groups: list[list[Indices]]) -> Indices | None:
        """Claim one of the children. Without learning, each cut or knob is as likely as another."""
        if not groups:
            return None
        if self._learns:
            children = list(itertools.chain(*groups))
            child = children[agent.act(self._encoder.encode(children))]
        else:
            child = self._rng.choice(self._rng.choice(groups))
        return child if self._claim(child) else None

    def _rewards(self, points: list[Indices]) -> Array:
        speeds = self._fitness()
        recent, first = (fmean(map(speeds.__getitem__, g)) for g in (self._previous, self._first))
        best = max(speeds.values())
        return np.array([reward_for(self._reward, speeds[p], best, recent, first) for p in points])

    def _learn(self, succeeded: list[Indices]) -> None:
        if not self._learns or not self._genes:
            return
        for point in itertools.islice(self._results, self._remembered, None):
            onward = list(itertools.chain(*self._mutations(point))) if self._discount else []
            following = self._encoder.encode(onward) if onward else None
            experience = Experience(point, self._encoder.encode([point])[0], following)
            self._crossing.remember(experience)
            self._mutating.remember(experience)
        self._remembered = len(self._results)
