import itertools
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from ann_accel import Network

EX4 = Path(__file__).parents[2] / "shared" / "data" / "ex4.npz"
random = np.random.default_rng(0)
THETAS = [random.normal(size=(4, 4)), random.normal(size=(2, 5))]
X, Y = random.normal(size=(6, 3)), np.eye(2)[[0, 1, 1, 0, 1, 0]]
XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]


def test_every_quantity_matches_the_textbooks_equations(execution):
    net, (theta1, theta2), m, alpha = Network(THETAS, **execution), THETAS, len(X), 0.7
    a1 = np.c_[np.ones(m), X]
    a2 = np.c_[np.ones(m), expit(a1 @ theta1.T)]
    h = expit(a2 @ theta2.T)
    delta3 = h - Y
    delta2 = (delta3 @ theta2 * a2 * (1 - a2))[:, 1:]
    unbiased = [np.c_[np.zeros(len(theta)), theta[:, 1:]] for theta in THETAS]
    cost = -(Y * np.log(h) + (1 - Y) * np.log(1 - h)).sum()
    cost = (cost + alpha / 2 * sum((theta**2).sum() for theta in unbiased)) / m
    gradient = [
        (delta2.T @ a1 + alpha * unbiased[0]) / m,
        (delta3.T @ a2 + alpha * unbiased[1]) / m,
    ]

    actual = [net.forward(X), *net.activations(X), *net.deltas(X, Y), net.cost(X, Y, alpha)]
    expected = [h, X, a2[:, 1:], h, delta2, delta3, cost, *gradient]
    for a, b in zip(actual + net.gradient(X, Y, alpha), expected, strict=True):
        assert_allclose(a, b, rtol=1e-12)


@pytest.mark.skipif(not EX4.exists(), reason="the course's digits and weights are not distributed")
def test_the_published_costs_and_accuracy(execution):
    data = np.load(EX4)
    net, labels = Network([data["Theta1"], data["Theta2"]], **execution), data["y"].ravel() - 1
    costs = [net.cost(data["X"], np.eye(10)[labels], alpha) for alpha in (0, 1, 3)]
    assert_allclose(costs, [0.287629, 0.383770, 0.576051], atol=5e-7)
    assert np.mean(net.forward(data["X"]).argmax(axis=1) == labels) == 0.9752


def test_a_threshold_unit_computes_at_least_two_of_three(execution):
    inputs = np.array(list(itertools.product([0, 1], repeat=3)))
    net = Network([[[-0.4, 0.3, 0.3, 0.3]]], activation="sign", **execution)
    assert_array_equal(net.forward(inputs)[:, 0], np.where(inputs.sum(axis=1) >= 2, 1, -1))
    with pytest.raises(ValueError, match="forward only"):
        net.gradient(inputs, np.ones(8))


@pytest.mark.parametrize("settings", [{}, {"solver": "gd", "max_iter": 2000}])
def test_a_hidden_layer_learns_xor_and_a_single_layer_does_not(execution, settings):
    deep, flat = (
        Network(sizes, "tanh", random_state=0, **execution).fit(*XOR, **settings)
        for sizes in ([2, 4, 1], [2, 1])
    )
    assert_allclose(deep.forward(XOR[0])[:, 0], XOR[1], atol=0.02)
    assert_allclose(flat.forward(XOR[0]), 0.5, atol=0.02)
    assert deep.costs[-1] < 0.01 < deep.costs[0]


def test_a_gradient_descent_step_subtracts_the_gradient(execution):
    net = Network(THETAS, **execution)
    cost, gradient = net.cost(X, Y, 2), net.gradient(X, Y, 2)
    net.fit(X, Y, 2, solver="gd", max_iter=1, learning_rate=0.3)
    assert_allclose(net.costs, [cost])
    for new, old, slope in zip(net.thetas, THETAS, gradient, strict=True):
        assert_allclose(new, old - 0.3 * slope)


def test_lbfgs_warns_when_it_runs_out_of_iterations():
    with pytest.warns(ConvergenceWarning):
        assert len(Network(THETAS).fit(X, Y, max_iter=2).costs) == 2


def test_divergence_is_an_error_that_keeps_the_weights():
    net = Network(THETAS, "relu", "squared_error")
    with pytest.raises(ValueError, match="diverged"):
        net.fit(X, Y, solver="gd", learning_rate=1e6)
    assert_array_equal(net.thetas[0], THETAS[0])


def test_sizes_give_seeded_random_weights():
    first, again, other = (Network([3, 5, 2], random_state=seed) for seed in (0, 0, 1))
    assert [theta.shape for theta in first.thetas] == [(5, 4), (2, 6)]
    assert_array_equal(first.thetas[0], again.thetas[0])
    assert not np.allclose(first.thetas[0], other.thetas[0])


def test_thetas_are_the_networks_own_and_may_be_edited():
    net = Network(THETAS)
    net.thetas[1][:] = 0
    assert_array_equal(net.forward(X), 0.5)
    assert THETAS[1].all()


def test_sparse_inputs_and_targets(execution):
    net, sparse = Network(THETAS, **execution), [scipy.sparse.csr_array(a) for a in (X, Y)]
    assert_allclose(net.gradient(*sparse)[0], net.gradient(X, Y)[0])
    assert_allclose(net.deltas(*sparse)[0], net.deltas(X, Y)[0])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Network([3]), "two or more"),
        (lambda: Network([3, 0, 1]), "positive sizes"),
        (lambda: Network([3, 4.0, 1]), "layers"),
        (lambda: Network([10**6, 10**9]), "layers gives"),
        (lambda: Network(THETAS[::-1]), r"thetas\[1\] has 4 columns, but needs 3"),
        (lambda: Network([[[np.nan, 1]]]), r"thetas\[0\] contains NaN"),
        (lambda: Network(THETAS, activation="swish"), "activation must be"),
        (lambda: Network(THETAS, jit="yes"), "jit"),
        (lambda: Network(THETAS, n_threads=0), "n_threads"),
        (lambda: Network(THETAS).forward(np.ones((2, 4))), "adds the bias"),
        (lambda: Network(THETAS).cost(X, Y.argmax(axis=1)), "one-hot"),
        (lambda: Network(THETAS).cost(X, 2 * Y - 1), "Y runs from -1"),
        (lambda: Network(THETAS, loss="log_loss").cost(X, 0 * Y), "sum to one"),
        (lambda: Network([3, 1], loss="log_loss"), "one_vs_all"),
        (lambda: Network(THETAS).cost(X, Y, alpha=-1), "alpha"),
        (lambda: Network(THETAS).fit(X, Y, solver="adam"), "solver"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
