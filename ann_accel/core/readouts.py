"""What a classifier reports, from its logits: a decision, probabilities or their logarithms."""

from collections.abc import Callable
from typing import NamedTuple

from ann_accel.core import Array, Namespace
from ann_accel.core.activations import log_logistic, logistic, softmax_terms, step

# A function that turns the logits into what a prediction returns.
Readout = Callable[[Namespace, Array], Array]


class ClassReadouts(NamedTuple):
    """The readouts of one kind of classifier."""

    decision: Readout
    distribution: Callable[[Namespace, Array], tuple[Array, Array]]  # p and log p

    def probability(self, xp: Namespace, z: Array) -> Array:
        return self.distribution(xp, z)[0]

    def log_probability(self, xp: Namespace, z: Array) -> Array:
        """Return the logarithm of `probability` itself, except where that has underflowed."""
        p, log_p = self.distribution(xp, z)
        return xp.where(p > float(xp.finfo(p.dtype).smallest_normal), xp.log(p), log_p)


def argmax(xp: Namespace, z: Array) -> Array:
    return xp.astype(xp.argmax(z, axis=1, keepdims=True), z.dtype)


def exclusive(xp: Namespace, z: Array) -> tuple[Array, Array]:
    """Return the softmax, for classes of which exactly one applies, and its logarithm."""
    p, shifted, total = softmax_terms(xp, z)
    return p, shifted - xp.log(total)


def independent(xp: Namespace, z: Array) -> tuple[Array, Array]:
    """Return a logistic probability for each label, and its logarithm."""
    return logistic(xp, z), log_logistic(xp, z)


def normalized(xp: Namespace, z: Array) -> tuple[Array, Array]:
    """Scale logistic outputs so that they sum to one."""
    return exclusive(xp, log_logistic(xp, z))


def complementary(xp: Namespace, z: Array) -> tuple[Array, Array]:
    """Spread one logistic output over two columns: 1 - logistic(z) is logistic(-z)."""
    signs = 2.0 * xp.arange(2, dtype=z.dtype, device=z.device) - 1.0
    return independent(xp, z * signs)


SOFTMAX = ClassReadouts(argmax, exclusive)
ONE_VS_ALL = ClassReadouts(argmax, normalized)
BINARY = ClassReadouts(step, complementary)
MULTILABEL = ClassReadouts(step, independent)
