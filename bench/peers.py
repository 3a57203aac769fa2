"""The same training run in each library: ReLU, softmax, Adam, L2, and a shuffle every epoch.

Each function takes host arrays, trains from new weights, and returns the last epoch's mean loss.
"""

import warnings
from functools import cache, partial
from itertools import pairwise

import numpy as np
import sklearn.neural_network
from sklearn.exceptions import ConvergenceWarning
from workloads import ALPHA, RATE

import ann_accel


def fit_estimator(library, work, X, y, **extras):
    model = library.MLPClassifier(
        work.layers[1:-1],
        batch_size=work.batch,
        max_iter=work.epochs,
        n_iter_no_change=work.epochs,
        random_state=0,
        **extras,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X, y).loss_


def first_weights(work, dtype):
    random = np.random.RandomState(0)
    return [
        (random.uniform(-1, 1, shape) * np.sqrt(6 / (fan_in + fan_out))).astype(dtype)
        for fan_in, fan_out in pairwise(work.layers)
        for shape in ((fan_in, fan_out), (fan_out,))
    ]


@cache
def torch_cost(compiled, layers, batch):
    import torch

    def cost(parameters, X, y):
        for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
            X = torch.relu(torch.addmm(bias, X, weights))
        return torch.nn.functional.cross_entropy(torch.addmm(parameters[-1], X, parameters[-2]), y)

    if compiled:
        torch.compiler.reset()  # Too many shapes for one function would end in eager execution.
    return torch.compile(cost, dynamic=False) if compiled else cost


def fit_torch(compiled, work, X, y):
    """The L2 term is the fused optimiser's, so it is left out of the reported loss."""
    import torch

    parameters = [torch.from_numpy(p).requires_grad_() for p in first_weights(work, X.dtype)]
    decayed = {"params": parameters[::2], "weight_decay": ALPHA / work.batch}
    optimizer = torch.optim.Adam([decayed, {"params": parameters[1::2]}], RATE, fused=True)
    cost, X, y = (
        torch_cost(compiled, work.layers, work.batch),
        torch.from_numpy(X),
        torch.from_numpy(y),
    )
    for _ in range(work.epochs):
        losses = []
        for rows in torch.randperm(work.rows).split(work.batch):
            optimizer.zero_grad()
            loss = cost(parameters, X.index_select(0, rows), y.index_select(0, rows))
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return float(torch.stack(losses).mean())


@cache
def jax_epoch():
    import jax
    import jax.numpy as jnp

    def cost(parameters, X, y):
        for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
            X = jax.nn.relu(X @ weights + bias)
        log_p = jax.nn.log_softmax(X @ parameters[-2] + parameters[-1])
        penalty = 0.5 * ALPHA * sum(jnp.sum(w * w) for w in parameters[::2])
        return (penalty - jnp.sum(log_p * jax.nn.one_hot(y, log_p.shape[1], dtype=X.dtype))) / len(
            y
        )

    def step(X, y, state, rows):
        parameters, means, squares, t = state
        loss, gradient = jax.value_and_grad(cost)(parameters, X[rows], y[rows])
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradient)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradient)
        rate = RATE * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        parameters = jax.tree.map(
            lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), parameters, means, squares
        )
        return (parameters, means, squares, t + 1), loss

    def epoch(state, X, y, batches):
        state, losses = jax.lax.scan(partial(step, X, y), state, batches)
        return state, losses.mean()

    return jax.jit(epoch, donate_argnums=0)


def fit_jax(work, X, y):
    import jax

    with jax.enable_x64(X.dtype == np.float64):
        parameters, random = first_weights(work, X.dtype), np.random.default_rng(0)
        moments = [[np.zeros_like(p) for p in parameters] for _ in range(2)]
        state, X, y = jax.device_put(((parameters, *moments, X.dtype.type(1)), X, y))
        for _ in range(work.epochs):
            batches = random.permutation(work.rows).astype(np.int32).reshape(-1, work.batch)
            state, loss = jax_epoch()(state, X, y, batches)
        return float(loss)


CONTENDERS = {
    "ann_accel": partial(fit_estimator, ann_accel),
    "scikit-learn": partial(fit_estimator, sklearn.neural_network),
    "torch": partial(fit_torch, False),
    "torch.compile": partial(fit_torch, True),
    "jax": fit_jax,
}
