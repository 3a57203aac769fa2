"""Every formula, once, as a pure function of arrays and their array-API namespace `xp`.

The legend, used throughout:

    X         (rows, features)    inputs
    y         (rows, outputs)     targets
    weights   (fan_in, fan_out)   with `bias` (fan_out,), one layer
    z         (rows, fan_out)     a layer's weighted sums; the last layer's are the logits
    a         (rows, fan_out)     its activations
    delta     (rows, fan_out)     the cost's derivative with respect to z

`parameters` is the flat list [weights, bias, weights, bias, ...], from the first layer on.
"""

from typing import Any, TypeAlias

Array: TypeAlias = Any
Namespace: TypeAlias = Any
