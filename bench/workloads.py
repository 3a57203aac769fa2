"""The networks that the benchmarks train, and data to train them on."""

from itertools import pairwise
from typing import NamedTuple

import no_cache  # noqa: F401
import numpy as np

RATE, ALPHA, MOMENTUM = 1e-3, 1e-4, 0.9  # scikit-learn's defaults, which every contender uses
PREDICTED_ROWS = 4096  # that a peer takes at a time, which keeps its activations in the cache
PRODUCT_SIZES = {"cpu": 2048, "cuda": 8192}  # of a square product that reaches a device's best rate


class Workload(NamedTuple):
    layers: tuple[int, ...]
    batch: int
    rows: int
    epochs: int
    precision: str = "float32"
    device: str = "cpu"
    activation: str = "relu"
    solver: str = "adam"
    regression: bool = False

    def __str__(self):
        return f"{'-'.join(map(str, self.layers))}/{self.batch}/{self.precision}".removesuffix(
            "/float32"
        )

    @property
    def dtype(self):
        return np.dtype("d" if self.precision == "float64" else "f")

    @property
    def sizes(self):
        """The layers as they are built: two classes share one logistic output."""
        is_binary = self.layers[-1] == 2 and not self.regression
        return (*self.layers[:-1], 1) if is_binary else self.layers

    @property
    def flops(self):
        """Three products a layer, except that nothing flows back into the inputs."""
        weights = np.multiply(self.layers[:-1], self.layers[1:])
        return 2 * int(3 * weights.sum() - weights[0]) * self.rows * self.epochs

    def data(self):
        """Return the classes or numbers that a small random network assigns, with noise."""
        random = np.random.default_rng(0)
        X = random.standard_normal((self.rows, self.layers[0]), dtype=self.dtype)
        hidden = np.tanh(X @ random.normal(0, self.layers[0] ** -0.5, (self.layers[0], 32)))
        logits = hidden @ random.standard_normal((32, self.layers[-1]))
        noisy = logits + random.gumbel(size=logits.shape)
        if self.regression:
            return X, (noisy / noisy.std()).astype(self.dtype).squeeze()
        return X, noisy.argmax(axis=1)


def first_weights(work):
    random = np.random.RandomState(0)
    return [
        (random.uniform(-1, 1, shape) * np.sqrt(6 / (fan_in + fan_out))).astype(work.dtype)
        for fan_in, fan_out in pairwise(work.sizes)
        for shape in ((fan_in, fan_out), (fan_out,))
    ]


def plain(X):
    """Return X as the dense array that PyTorch, JAX and ONNX Runtime need."""
    return X.toarray() if hasattr(X, "toarray") else np.ascontiguousarray(X)


def workload(text, device="cpu", rows=None, epochs=3):
    """Read "64-100-10/200", which may end in a precision such as "/float64".

    The data is whole batches: by default up to 100,000 rows or 20 million numbers, but at least
    eight batches.
    """
    layers, batch, precision, *_ = [*text.split("/"), "float32"]
    layers, batch = tuple(map(int, layers.split("-"))), int(batch)
    rows = rows or max(8 * batch, min(100_000, 20_000_000 // layers[0]))
    return Workload(layers, batch, rows // batch * batch, epochs, precision, device)


HEADLINE = {
    "cpu": [
        "64-100-10/200",
        "20-64-64-3/32",
        "54-128-128-7/256",
        "784-256-128-10/128",
        "784-1024-1024-10/1024",
    ],
    "cuda": [
        "64-100-10/200",
        "54-128-128-7/256",
        "784-256-128-10/128",
        "784-256-128-10/128/tf32",
        "784-1024-1024-10/1024/tf32",
        "784-1024-1024-10/1024/bfloat16",
        "1024-4096-4096-4096-100/8192/bfloat16",
    ],
}
ENSEMBLES = {  # each with its number of members
    "cpu": [
        (Workload((64, 100, 10), 200, 100_000, 10), 16),
        (Workload((20, 64, 64, 3), 32, 48_000, 4), 16),
        (Workload((54, 128, 128, 7), 256, 51_200, 8), 5),
    ],
    "cuda": [(Workload((64, 100, 10), 200, 100_000, 10, device="cuda"), 64)],
}
