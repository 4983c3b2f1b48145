"""The networks of GA-DQN and the Gaussian process of auto: their gradients, and what they learn."""

import numpy as np
import pytest

from tunebook import search
from tunebook._schedules.traced import tilings
from tunebook.search._dqn import Agent, Learning, Network
from tunebook.search._ga_dqn import reward_for
from tunebook.search._gaussian import GaussianProcess

STEP = 1e-6


def slope(loss, parameter, index):
    values = []
    for change in (STEP, -2 * STEP):
        parameter[index] += change
        values.append(loss())
    parameter[index] += STEP
    return (values[0] - values[1]) / (2 * STEP)


def settings(**changes):
    usual = {"hidden": (32, 16), "learning_rate": 3e-3, "discount": 0.5, "batch_size": 32}
    usual |= {"memory": 200, "warm_up": 10, "train_every": 1, "target_every": 20}
    usual |= {"epsilon_start": 1, "epsilon_decay": 0.99, "epsilon_end": 0.1}
    return Learning(**usual | changes)


def test_backpropagation_matches_finite_differences():
    rng = np.random.default_rng(0)
    network = Network([3, 7, 5, 4], rng)
    for biases in network.parameters[1::2]:
        biases += rng.normal(size=biases.shape) / 10  # away from the kink at zero
    states, actions, goals = rng.random((6, 3)), rng.integers(4, size=6), rng.normal(size=6)

    def loss():
        return ((network(states)[np.arange(6), actions] - goals) ** 2).mean()

    gradients = network.gradients(states, actions, goals)
    for parameter, gradient in zip(network.parameters, gradients, strict=True):
        expected = [slope(loss, parameter, index) for index in np.ndindex(parameter.shape)]
        np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-7)


def test_an_agent_learns_which_action_each_state_needs():
    agent, rng, states = Agent(2, 4, settings(), seed=0), np.random.default_rng(0), np.eye(2)
    assert (agent.target(states) == agent.network(states)).all()
    for _ in range(500):
        which = rng.integers(2)
        action = agent.act(states[which])
        agent.observe(states[which], action, float(action == (3, 1)[which]), states[1 - which])

    assert agent.network(states).argmax(1).tolist() == [3, 1]
    # A reward of 1 at every step, discounted by half, is worth 2.
    np.testing.assert_allclose(agent.network(states).max(1), 2, atol=0.1)
    assert (agent.epsilon, len(agent.memory)) == (0.1, 200)


def test_the_last_slot_of_the_memory_is_learnt_from():
    agent, state = Agent(1, 2, settings(memory=2, discount=0, warm_up=1), seed=0), np.ones(1)
    for action in (0, 1) * 150:
        agent.observe(state, action, 5.0 * action, state)
    np.testing.assert_allclose(agent.network(state), [0, 5], atol=0.1)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("R1", [-2, -1, 1.9, 2, 3, 6]), ("R2", [0, 0, 0, 0, 0, 8]), ("R3", [-4, -3, -0.1, 0, 5, 40])],
)
def test_rewards_rise_with_fitness_and_a_failure_is_worst(kind, expected):
    rewards = [reward_for(kind, f, best=7, recent=4, first=2) for f in (0, 1, 3.9, 4, 5, 8)]
    assert rewards == pytest.approx(expected)


def test_ga_dqn_trains_within_a_small_budget_and_uses_every_cut():
    knobs = {name: tilings(720, 3) for name in "abcd"}
    tuner = search.create("ga-dqn", knobs, trials=120, memory=999)
    while points := tuner.ask(4):
        tuner.tell(points, [1 + sum(tiling[0] for tiling in p.values()) for p in points])
        assert len(tuner._population) in (0, 10)

    assert {action for _, action, _, _ in tuner._crossing.memory} == {0, 1, 2}
    assert max(tuner._crossing.epsilon, tuner._mutating.epsilon) == 0.1
    for state, action, _, following in tuner._mutating.memory:
        (changed,) = np.flatnonzero(state != following)
        assert action in (0, changed + 1)
        assert state.max() < 1


def test_the_gaussian_process_has_the_right_gradient_and_finds_what_matters():
    rng = np.random.default_rng(0)
    x = rng.random((40, 4))
    y = np.sin(5 * x[:, 0]) - np.sin(5 * x[:, 0]).mean()
    model = GaussianProcess(np.array([0, 1, 2, 2]), [False, False, True])
    expected = [slope(lambda: model.loss(x, y), model._logs, index) for index in range(4)]
    np.testing.assert_allclose(model.gradient(x, y), expected, rtol=1e-3, atol=1e-4)

    model.fit(x, y)
    assert model._logs[0] > model._logs[1] + 2
