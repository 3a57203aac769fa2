"""Every formula, once, as a pure function of arrays and their array-API namespace `xp`.

The legend, used throughout:

    X         (rows, features)    inputs
    y         (rows, outputs)     targets
    weights   (fan_in, fan_out)   with `bias` (fan_out,), one layer
    z         (rows, fan_out)     a layer's weighted sums; the last layer's are the logits
    a         (rows, fan_out)     its activations
    delta     (rows, fan_out)     the cost's derivative with respect to z

`parameters` is the flat list [weights, bias, weights, bias, ...], from the first layer on. A
recurrent network's ends with one feedback matrix for each hidden layer.

For sequences, a row is one time step of one sequence, and `xp.scan` walks through time. It is
the one function here that the array API lacks; `backends/sequences.py` defines it.
"""

from typing import Any, TypeAlias

Array: TypeAlias = Any
Namespace: TypeAlias = Any
