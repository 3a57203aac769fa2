"""One Elman classifier in each library: tanh, Adam, an L2 term, clipping, and a shuffle an epoch.

Each function takes a list of standardised sequences, trains from new weights, and returns a
function that classifies another such list.
"""

from functools import cache, partial

import numpy as np
from peers import jax_adam
from workloads import ALPHA, RATE

import ann_accel

CLIP = 1.0


def padded(X):
    lengths = np.array([len(x) for x in X])
    block = np.zeros((len(X), lengths.max(), X[0].shape[1]), np.float32)
    block[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(X)
    return block, lengths


def fit_ours(X, y, units, batch, epochs):
    settings = {"batch_size": batch, "max_iter": epochs, "n_iter_no_change": epochs}
    return ann_accel.RNNClassifier((units,), random_state=0, **settings).fit(X, y).predict


def fit_torch(X, y, units, batch, epochs):
    """Each batch is padded to its own longest sequence, which is faster than packing it."""
    import torch

    torch.manual_seed(0)
    rnn = torch.nn.RNN(X[0].shape[1], units, batch_first=True)
    head = torch.nn.Linear(units, y.max() + 1)
    parameters = [*rnn.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, RATE, weight_decay=ALPHA / batch, fused=True)

    def logits(block, lengths):
        return head(rnn(block[:, : lengths.max()])[0][torch.arange(len(block)), lengths - 1])

    block, lengths, y = map(torch.from_numpy, (*padded(X), y))
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(batch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                logits(block[rows], lengths[rows]), y[rows]
            ).backward()
            torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
            optimizer.step()
    return lambda X: logits(*map(torch.from_numpy, padded(X))).argmax(1).numpy()


@cache
def jax_functions():
    import jax
    import jax.numpy as jnp

    def logits(parameters, block, lengths):
        weights, bias, feedback, head, head_bias = parameters

        def step(state, now):
            drive, running = now
            return jnp.where(running[:, None], jnp.tanh(drive + state @ feedback), state), None

        running = jnp.arange(block.shape[1])[:, None] < lengths
        start = jnp.zeros((len(block), len(bias)))
        state, _ = jax.lax.scan(step, start, (block.swapaxes(0, 1) @ weights + bias, running))
        return state @ head + head_bias

    def cost(parameters, block, lengths, y):
        log_p = jax.nn.log_softmax(logits(parameters, block, lengths))
        penalty = 0.5 * ALPHA * sum(jnp.sum(w * w) for w in parameters if w.ndim == 2)
        return (penalty - jnp.sum(log_p * jax.nn.one_hot(y, log_p.shape[1]))) / len(y)

    def update(data, state, rows):
        gradient = jax.grad(cost)(state[0], *(array[rows] for array in data))
        factor = CLIP / jnp.maximum(jnp.sqrt(sum(jnp.sum(g * g) for g in gradient)), CLIP)
        return jax_adam(state, [factor * g for g in gradient]), None

    def epoch(state, data, batches, rest):
        state, _ = jax.lax.scan(partial(update, data), state, batches)
        return update(data, state, rest)[0] if len(rest) else state

    return jax.jit(epoch, donate_argnums=0), jax.jit(logits)


def fit_jax(X, y, units, batch, epochs):
    import jax

    (epoch, logits), random = jax_functions(), np.random.default_rng(0)
    shapes = [(X[0].shape[1], units), units, (units, units), (units, y.max() + 1), y.max() + 1]
    first = [random.uniform(-1, 1, shape).astype(np.float32) / units**0.5 for shape in shapes]
    moments = [[np.zeros_like(array) for array in first] for _ in range(2)]
    state, data = jax.device_put(((first, *moments, np.float32(1)), (*padded(X), y)))
    for _ in range(epochs):
        whole, rest = np.split(
            random.permutation(len(y)).astype(np.int32), [len(y) // batch * batch]
        )
        state = epoch(state, data, whole.reshape(-1, batch), rest)
    parameters = jax.block_until_ready(state[0])
    return lambda X: np.asarray(logits(parameters, *padded(X))).argmax(1)


CONTENDERS = {"ann_accel": fit_ours, "torch": fit_torch, "jax": fit_jax}
