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


def fit_ours(work, X, y, **extras):
    """On a GPU, jit="auto" would run eagerly."""
    settings = {"backend": work.device, "precision": work.precision}
    settings["jit"] = "auto" if work.device == "cpu" else True
    return fit_estimator(ann_accel, work, X, y, **settings | extras)


def first_weights(work, dtype):
    random = np.random.RandomState(0)
    return [
        (random.uniform(-1, 1, shape) * np.sqrt(6 / (fan_in + fan_out))).astype(dtype)
        for fan_in, fan_out in pairwise(work.layers)
        for shape in ((fan_in, fan_out), (fan_out,))
    ]


@cache
def torch_cost(compiled, *shape_and_precision):
    import torch

    def cost(parameters, X, y):
        for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
            X = torch.relu(torch.addmm(bias, X, weights))
        return torch.nn.functional.cross_entropy(torch.addmm(parameters[-1], X, parameters[-2]), y)

    if compiled:
        torch.compiler.reset()  # Too many shapes for one function would end in eager execution.
    return torch.compile(cost, dynamic=False) if compiled else cost


def captured(step, rows):
    """Return `step` as a replayed CUDA graph. PyTorch needs a few real steps before a capture."""
    import torch

    graph, stream, rows = torch.cuda.CUDAGraph(), torch.cuda.Stream(), rows.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(rows)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(rows)
    return lambda new_rows: (rows.copy_(new_rows), graph.replay())


def fit_torch(mode, work, X, y):
    """The L2 term is the fused optimiser's, so it is left out of the reported loss."""
    import torch

    torch.set_float32_matmul_precision("high" if work.precision == "tf32" else "highest")
    weights = first_weights(work, X.dtype)
    X, y, *parameters = (torch.from_numpy(a).to(work.device) for a in (X, y, *weights))
    parameters, total = [p.requires_grad_() for p in parameters], X.new_zeros(())
    groups = [
        {"params": parameters[::2], "weight_decay": ALPHA / work.batch},
        {"params": parameters[1::2]},
    ]
    optimizer = torch.optim.Adam(groups, RATE, fused=True, capturable=mode == "graph")
    cost = torch_cost(mode == "compile", work.layers, work.batch, work.precision)
    if work.precision == "bfloat16":
        cost = torch.autocast(work.device, torch.bfloat16, cache_enabled=False)(cost)

    def step(rows):
        optimizer.zero_grad()
        loss = cost(parameters, X.index_select(0, rows), y.index_select(0, rows))
        loss.backward()
        optimizer.step()
        total.add_(loss.detach())

    run = captured(step, torch.arange(work.batch, device=work.device)) if mode == "graph" else step
    for _ in range(work.epochs):
        total.zero_()
        for rows in torch.randperm(work.rows, device=work.device).split(work.batch):
            run(rows)
    return float(total) * work.batch / work.rows


def jax_adam(state, gradient):
    import jax
    import jax.numpy as jnp

    parameters, means, squares, t = state
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradient)
    squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradient)
    rate = RATE * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    parameters = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), parameters, means, squares
    )
    return parameters, means, squares, t + 1


@cache
def jax_epoch(device, precision):
    import jax
    import jax.numpy as jnp

    def product(a, b):
        if precision == "bfloat16":
            return (a.astype(precision) @ b.astype(precision)).astype(b.dtype)
        exact = device == "cuda" and precision != "tf32"  # On a GPU, JAX's default is TF32.
        return jnp.dot(a, b, precision="highest" if exact else None)

    def cost(parameters, X, y):
        for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
            X = jax.nn.relu(product(X, weights) + bias)
        log_p = jax.nn.log_softmax(product(X, parameters[-2]) + parameters[-1])
        penalty = 0.5 * ALPHA * sum(jnp.sum(w * w) for w in parameters[::2])
        return (penalty - jnp.sum(log_p * jax.nn.one_hot(y, log_p.shape[1], dtype=X.dtype))) / len(
            y
        )

    def step(X, y, state, rows):
        loss, gradient = jax.value_and_grad(cost)(state[0], X[rows], y[rows])
        return jax_adam(state, gradient), loss

    def epoch(state, X, y, batches):
        state, losses = jax.lax.scan(partial(step, X, y), state, batches)
        return state, losses.mean()

    return jax.jit(epoch, donate_argnums=0)


def fit_jax(work, X, y):
    import jax

    with jax.enable_x64(X.dtype == np.float64):
        parameters, random = first_weights(work, X.dtype), np.random.default_rng(0)
        moments = [[np.zeros_like(p) for p in parameters] for _ in range(2)]
        state, X, y = jax.device_put(
            ((parameters, *moments, X.dtype.type(1)), X, y), jax.devices(work.device)[0]
        )
        for _ in range(work.epochs):
            batches = random.permutation(work.rows).astype(np.int32).reshape(-1, work.batch)
            state, loss = jax_epoch(work.device, work.precision)(state, X, y, batches)
        return float(loss)


CONTENDERS = {
    "ann_accel": fit_ours,
    "scikit-learn": partial(fit_estimator, sklearn.neural_network),
    "torch": partial(fit_torch, "eager"),
    "torch.compile": partial(fit_torch, "compile"),
    "torch.graph": partial(fit_torch, "graph"),
    "jax": fit_jax,
}
PEERS = {
    "cpu": ["scikit-learn", "torch", "torch.compile", "jax"],
    "cuda": ["torch", "torch.compile", "torch.graph", "jax"],
}
