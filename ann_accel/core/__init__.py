"""Every formula, once, as a pure function of arrays and their array-API namespace `xp`.

The legend, used throughout:

    X, x      (rows, features)    the inputs of a network, and of one layer
    y         (rows, outputs)     the targets, or the outputs of one layer
    z         (rows, units)       a layer's weighted sums; the last layer's are the logits
    a         (rows, units)       its activations
    delta     (rows, units)       the cost's derivative with respect to z
    dy        (rows, units)       the cost's derivative with respect to a layer's outputs
    p                             a layer's parameters, by name

For sequences, a row is one time step of one sequence, and `xp.scan` walks through time. It is
the one function here that the array API lacks; `backends/sequences.py` defines it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of NumPy, of CuPy or of the tracer
Namespace: TypeAlias = Any
Scalar: TypeAlias = Any  # a number, or the tracer's stand-in for one
Arrays: TypeAlias = Sequence[Array]
NamedArrays: TypeAlias = Mapping[str, Array]
