"""A fitted network: its weights as users see them, and its forward pass on their inputs."""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import Tags

from ann_accel import backends
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.cost import Wiring
from ann_accel.core.multilayer import Multilayer
from ann_accel.core.steps import Predict, Readout, Reveal
from ann_accel.data.matrices import as_numbers, check_finite, float_dtype
from ann_accel.data.resident import is_cupy, own_device, to_host
from ann_accel.data.sources import values_and_header
from ann_accel.estimators import preparation
from ann_accel.estimators.parameters import NetworkParameters
from ann_accel.training import passes
from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters

PADDING_REMEDY = (
    " If NaN pads the sequences to one length, pass a list of (steps, features) arrays without the "
    "padding instead."
)


@lru_cache(256)
def _layer_sizes(wiring: Wiring, shapes: tuple[tuple[int, ...], ...], depth: int) -> list[int]:
    """Return the units in each layer of such a network, or none if the shapes do not make one."""
    if not (shapes and shapes[0]):
        return []
    sizes = [shapes[0][0], *map(math.prod, shapes[1 : 2 * depth : 2])]
    return sizes if list(shapes) == wiring.shapes(sizes) else []


class Predicting(NetworkParameters):
    @property
    def _weights_name(self) -> str:
        is_ensemble = "estimators_" in self.__dict__ and "coefs_" not in self.__dict__
        return "estimators_" if is_ensemble else "coefs_"

    def _members(self) -> list[Any]:
        return [self] if self._weights_name == "coefs_" else self.estimators_

    def _check_single(self, what: str) -> None:
        self._check_fitted()
        if self._members()[0] is not self:
            raise ValueError(
                f"{what} needs one network. Use a member of this ensemble's estimators_."
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing != "error"
        return tags

    def hidden_activations(self, X: Any, layer: int = -1) -> Any:
        """Return a hidden layer's activations, with a row wherever `predict` has an answer.

        `layer` indexes `hidden_layer_sizes`, so the default is the last one.
        """
        self._check_single("hidden_activations")
        depth = len(self.coefs_) - 1
        if not (isinstance(layer, Integral) and -depth <= layer < depth):
            raise ValueError(f"layer={layer!r} is no index of this model's {depth} hidden layers.")
        function = Reveal(self._wiring(), int(layer) % depth)
        return self._answers(X, lambda *given: self._forward(function, *given))

    def _wiring(self) -> Wiring:
        return Multilayer(ACTIVATIONS[self.activation])

    def _output_function(self) -> Readout:
        """Users of scikit-learn also set `out_activation_` to a hidden layer's activation."""
        return (OUTPUTS.get(self.out_activation_) or ACTIVATIONS[self.out_activation_]).function

    def _read(self, X: Any, name: str, resident: bool) -> tuple[Examples, Any]:
        """Return X as numbers, and the object that has its columns' names."""
        return Examples(as_numbers(X, name, resident)), X

    def _arranged(self, outputs: Any, X: Any, inputs: Examples) -> Any:
        """Give outputs, which have a row for each target, the form that goes with X."""
        return outputs

    def _as_given(self, inputs: Examples) -> Any:
        """Undo `_read`."""
        return inputs.X

    def _for_scorers(self) -> Any:
        """Return a copy that takes what `_as_given` returns."""
        return self._copy(without={"feature_names_in_"})

    def _inputs(
        self, backend: backends.Backend, X: Any, reset: bool, name: str = "X", later: bool = False
    ) -> Examples:
        """With `later`, the check that X is finite may be left to the prediction."""
        X, header = values_and_header(X)
        inputs, named = self._read(X, name, backend.name == "cuda")
        named = named if header is None else header
        fitted = self.__sklearn_is_fitted__()
        allow_nan = preparation.fills(self._members()[0]) if fitted else self.missing != "error"
        remedy = preparation.LATE_REMEDY if fitted else preparation.REMEDY
        if inputs.bounds is not None:
            remedy += PADDING_REMEDY
        check = partial(
            check_finite,
            inputs.X,
            name,
            given=named,
            allow_nan=allow_nan,
            remedy=remedy,
            bounds=inputs.bounds,
        )
        if later and not (allow_nan or self.precision):
            inputs = inputs.checked_by(check)
        else:
            check()
        self._check_columns(named, inputs.X.shape[1], reset)
        return inputs

    def _outputs(
        self,
        X: Any,
        readout: Readout,
        finish: Callable[[Any], Any] = lambda a: a,
        logarithms: bool = False,
    ) -> Any:
        """Return the members' mean output. `logarithms` are averaged as the numbers would be."""
        members = self._members()
        if members[0] is not self and members[0].precision != self.precision:
            members = [member._copy().set_params(precision=self.precision) for member in members]

        def mean(*given: Any) -> Any:
            outputs = (
                m._restored(m._forward(Predict(m._wiring(), readout), *given)) for m in members
            )
            total = next(outputs)
            if len(members) > 1:
                with own_device(total):
                    total = reduce(np.logaddexp if logarithms else np.add, outputs, total)
                    total = total - math.log(len(members)) if logarithms else total / len(members)
            return finish(total)

        return self._answers(X, mean)

    def _answers(self, X: Any, compute: Callable[[backends.Backend, Examples, bool], Any]) -> Any:
        """Answer for X as the user gave it. The answers for a CuPy array stay on the card."""

        def answer(backend: backends.Backend, part: Any) -> Any:
            inputs = self._inputs(backend, part, reset=False, later=True)
            with backend.library.scope():  # An ensemble's members share one upload.
                outputs = compute(backend, inputs, is_cupy(part))
            return self._arranged(outputs, values_and_header(part)[0], inputs)

        return self._piecewise(X, answer)

    def _forward(
        self,
        function: Predict | Reveal,
        backend: backends.Backend,
        inputs: Examples,
        resident: bool,
    ) -> Any:
        first = np.asarray(to_host(self.coefs_[0]))
        dtype = self._dtype(np.result_type(inputs.X.dtype, first.dtype))
        ready = preparation.with_statistics(self, inputs, dtype)
        trained = getattr(self, "t_", 0)
        return passes.predict(
            backend, function, self._parameters(dtype), ready, None, trained, resident
        )

    def _restored(self, outputs: Any) -> Any:
        """Undo any scaling of the targets."""
        return outputs

    def _dtype(self, natural: np.dtype[Any]) -> np.dtype[Any]:
        if self.precision:
            return np.dtype(backends.PRECISIONS[self.precision])
        return float_dtype(natural)

    def _keep_parameters(self, parameters: Parameters) -> None:
        self.__dict__.update(coefs_=parameters[::2], intercepts_=parameters[1::2])

    def _listed_parameters(self) -> list[Any]:
        return [*chain.from_iterable(zip(self.coefs_, self.intercepts_, strict=False))]

    def _parameters(self, dtype: np.dtype[Any], sizes: list[int] | None = None) -> Parameters:
        """Return the current weights, which users may have edited, after checking their shapes."""
        parameters = [np.asarray(to_host(array), dtype) for array in self._listed_parameters()]
        shapes = [array.shape for array in parameters]
        depth = len(self.coefs_)
        own = _layer_sizes(self._wiring(), tuple(shapes), depth)
        features = getattr(self, "n_features_in_", None)
        outputs = getattr(self, "n_outputs_", None)
        whole = own and depth == len(self.intercepts_)
        if not (whole and features in (None, own[0]) and outputs in (None, own[-1])):
            raise ValueError(
                f"coefs_ and intercepts_ have the shapes {shapes}, which do not make this kind of "
                f"network from {features} features to {outputs} outputs."
            )
        if sizes and sizes != own:
            cause = "y's columns" if sizes[:-1] == own[:-1] else "hidden_layer_sizes"
            raise ValueError(
                f"Training cannot carry on: the model has layers of {own} units, but {cause} would "
                f"make that {sizes}. To start again, call fit with warm_start=False."
            )
        return parameters
