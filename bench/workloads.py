"""The networks that the benchmarks train, and data to train them on."""

from typing import NamedTuple

import numpy as np

RATE, ALPHA = 1e-3, 1e-4  # scikit-learn's defaults, which every contender uses


class Workload(NamedTuple):
    layers: tuple[int, ...]
    batch: int
    rows: int
    epochs: int

    def __str__(self):
        return f"{'-'.join(map(str, self.layers))}/{self.batch}"

    @property
    def flops(self):
        """Three products a layer, except that nothing flows back into the inputs."""
        weights = np.multiply(self.layers[:-1], self.layers[1:])
        return 2 * int(3 * weights.sum() - weights[0]) * self.rows * self.epochs

    def data(self, dtype="float32"):
        """Return classes that a small random network assigns, with noise."""
        random = np.random.default_rng(0)
        X = random.standard_normal((self.rows, self.layers[0]), dtype=dtype)
        hidden = np.tanh(X @ random.normal(0, self.layers[0] ** -0.5, (self.layers[0], 32)))
        logits = hidden @ random.standard_normal((32, self.layers[-1]))
        return X, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def workload(text, epochs=3):
    """Read "64-100-10/200". The data is whole batches: up to 100,000 rows or 20 million numbers."""
    layers, batch = text.split("/")
    layers, batch = tuple(map(int, layers.split("-"))), int(batch)
    rows = max(8, min(100_000, 20_000_000 // layers[0]) // batch) * batch
    return Workload(layers, batch, rows, epochs)


HEADLINE = [
    "64-100-10/200",
    "20-64-64-3/32",
    "54-128-128-7/256",
    "784-256-128-10/128",
    "784-1024-1024-10/1024",
]
