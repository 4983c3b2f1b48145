"""The networks of GA-DQN and the Gaussian process of auto: their gradients, and what they learn."""

import numpy as np
import pytest

from tunebook import search
from tunebook._schedules.traced import tilings
from tunebook.search._dqn import Agent, Experience, Learning, Network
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
    usual |= {"memory": 200, "warm_up": 10, "train_every": 1, "updates": 2, "target_every": 20}
    usual |= {"epsilon_start": 1, "epsilon_decay": 0.99, "epsilon_end": 0.1}
    return Learning(**usual | changes)


def test_backpropagation_matches_finite_differences():
    rng = np.random.default_rng(0)
    network = Network([3, 7, 5], rng)
    for biases in network.parameters[1::2]:
        biases += rng.normal(size=biases.shape) / 10  # away from the kink at zero
    states, goals = rng.random((6, 3)), rng.normal(size=6)

    def loss():
        return ((network(states) - goals) ** 2).mean()

    gradients = network.gradients(states, goals)
    for parameter, gradient in zip(network.parameters, gradients, strict=True):
        expected = [slope(loss, parameter, index) for index in np.ndindex(parameter.shape)]
        np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-7)


def test_an_agent_values_an_action_by_its_reward_and_by_what_it_leads_to():
    """Points 0 and 1 have the same reward, but 0 leads on to the best point and 1 to the worst."""
    features, rewards = np.eye(4), np.array([0, 0, 2**0.5, -(2**0.5)])
    agent = Agent(4, settings(memory=4, warm_up=0), lambda ps: rewards[[p for (p,) in ps]], seed=0)
    for point, following in enumerate([features[2:], features[3:], None, None]):
        agent.remember(Experience((point,), features[point], following))
    for _ in range(300):
        agent.act(features)

    np.testing.assert_allclose(agent.network(features), [0.707, -0.707, *rewards[2:]], atol=0.05)
    assert agent.epsilon == 0.1


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("R1", [-2, -1, 1.9, 2, 3, 6]), ("R2", [0, 0, 0, 0, 0, 8]), ("R3", [-4, -3, -0.1, 0, 5, 40])],
)
def test_rewards_rise_with_fitness_and_a_failure_is_worst(kind, expected):
    rewards = [reward_for(kind, f, best=7, recent=4, first=2) for f in (0, 1, 3.9, 4, 5, 8)]
    assert rewards == pytest.approx(expected)


def test_where_one_action_is_plainly_right_the_agents_find_it():
    """Only one knob of twelve matters, and its cost falls steadily."""
    knobs = {f"k{number}": range(40 if number == 7 else 4) for number in range(12)}

    def lowest(learn):
        options = {"tuner": "ga-dqn", "trials": 60, "learn": learn}
        runs = (search.minimize(lambda p: 1 + p["k7"], knobs, seed=s, **options) for s in range(8))
        return sum(found.point["k7"] for found in runs)

    assert 3 * lowest(learn=True) < lowest(learn=False)


@pytest.mark.parametrize("options", [{}, {"discount": 0.9, "reward": "R2", "memory": 20}])
def test_ga_dqn_spends_its_budget_on_tilings_in_batches(options):
    tuner = search.create("ga-dqn", dict.fromkeys("abcd", tilings(720, 3)), trials=40, **options)
    while points := tuner.ask(4):
        tuner.tell(points, [1 + sum(tiling[0] for tiling in p.values()) for p in points])
    assert tuner.best.trials == 40


def test_the_gaussian_process_has_the_right_gradient_and_finds_what_matters():
    rng = np.random.default_rng(0)
    x = rng.random((40, 4))
    y = np.sin(5 * x[:, 0]) - np.sin(5 * x[:, 0]).mean()
    model = GaussianProcess(np.array([0, 1, 2, 2]), [False, False, True])
    expected = [slope(lambda: model.loss(x, y), model._logs, index) for index in range(4)]
    np.testing.assert_allclose(model.gradient(x, y), expected, rtol=1e-3, atol=1e-4)

    model.fit(x, y)
    assert model._logs[0] > model._logs[1] + 2
