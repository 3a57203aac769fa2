"""One Elman classifier in each library: tanh, Adam, an L2 term, clipping, and a shuffle an epoch.

Each is made from (units, batch, epochs), and takes lists of standardised sequences.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax_peer import adam
from workloads import ALPHA, RATE

import ann_accel

CLIP = 1.0


def padded(X):
    lengths = np.array([len(x) for x in X])
    block = np.zeros((len(X), lengths.max(), X[0].shape[1]), np.float32)
    block[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(X)
    return block, lengths


def ours(units, batch, epochs, **extras):
    settings = {"batch_size": batch, "max_iter": epochs, "n_iter_no_change": epochs}
    return ann_accel.RNNClassifier((units,), random_state=0, **settings, **extras)


class TorchElman:
    """Each batch is padded to its own longest sequence, which is faster than packing it."""

    def __init__(self, units, batch, epochs):
        self.units, self.batch, self.epochs = units, batch, epochs

    def _logits(self, block, lengths):
        states, _ = self.rnn(block[:, : lengths.max()])
        return self.head(states[torch.arange(len(block)), lengths - 1])

    def fit(self, X, y):
        torch.manual_seed(0)
        self.rnn = torch.nn.RNN(X[0].shape[1], self.units, batch_first=True)
        self.head = torch.nn.Linear(self.units, y.max() + 1)
        self.parameters = [*self.rnn.parameters(), *self.head.parameters()]
        decay = ALPHA / self.batch
        self.optimizer = torch.optim.Adam(self.parameters, RATE, weight_decay=decay, fused=True)
        return self.partial_fit(X, y, self.epochs)

    def partial_fit(self, X, y, epochs=1):
        block, lengths, y = map(torch.from_numpy, (*padded(X), y))
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(self.batch):
                self.optimizer.zero_grad()
                logits = self._logits(block[rows], lengths[rows])
                torch.nn.functional.cross_entropy(logits, y[rows]).backward()
                torch.nn.utils.clip_grad_norm_(self.parameters, CLIP, foreach=True)
                self.optimizer.step()
        return self

    @torch.inference_mode()
    def predict(self, X):
        return self._logits(*map(torch.from_numpy, padded(X))).argmax(1).numpy()


@jax.jit
def jax_logits(parameters, block, lengths):
    weights, bias, feedback, head, head_bias = parameters

    def step(state, now):
        drive, running = now
        return jnp.where(running[:, None], jnp.tanh(drive + state @ feedback), state), None

    running = jnp.arange(block.shape[1])[:, None] < lengths
    start = jnp.zeros((len(block), len(bias)))
    state, _ = jax.lax.scan(step, start, (block.swapaxes(0, 1) @ weights + bias, running))
    return state @ head + head_bias


def jax_cost(parameters, block, lengths, y):
    log_p = jax.nn.log_softmax(jax_logits(parameters, block, lengths))
    penalty = 0.5 * ALPHA * sum(jnp.sum(w * w) for w in parameters if w.ndim == 2)
    return (penalty - jnp.sum(log_p * jax.nn.one_hot(y, log_p.shape[1]))) / len(y)


def jax_update(data, state, rows):
    gradient = jax.grad(jax_cost)(state[0], *(array[rows] for array in data))
    factor = CLIP / jnp.maximum(jnp.sqrt(sum(jnp.sum(g * g) for g in gradient)), CLIP)
    return adam(state, [factor * g for g in gradient]), None


@partial(jax.jit, donate_argnums=0)
def jax_epoch(state, data, batches, rest):
    if len(batches):
        state, _ = jax.lax.scan(partial(jax_update, data), state, batches)
    return jax_update(data, state, rest)[0] if len(rest) else state


class JaxElman:
    """All sequences are padded to one length, and an epoch is a `scan` of `scan`s."""

    def __init__(self, units, batch, epochs):
        self.units, self.batch, self.epochs = units, batch, epochs

    def fit(self, X, y):
        units, classes, self.random = self.units, y.max() + 1, np.random.default_rng(0)
        shapes = [(X[0].shape[1], units), units, (units, units), (units, classes), classes]
        first = [self.random.uniform(-1, 1, s).astype(np.float32) / units**0.5 for s in shapes]
        moments = [[np.zeros_like(array) for array in first] for _ in range(2)]
        self.state = jax.device_put((first, *moments, np.float32(1)))
        return self.partial_fit(X, y, self.epochs)

    def partial_fit(self, X, y, epochs=1):
        data = jax.device_put((*padded(X), y))
        for _ in range(epochs):
            order = self.random.permutation(len(y)).astype(np.int32)
            whole, rest = np.split(order, [len(y) // self.batch * self.batch])
            self.state = jax_epoch(self.state, data, whole.reshape(-1, self.batch), rest)
        jax.block_until_ready(self.state)
        return self

    def predict(self, X):
        return np.asarray(jax_logits(self.state[0], *padded(X))).argmax(1)


MODELS = {"ann_accel": ours, "torch": TorchElman, "jax": JaxElman}
