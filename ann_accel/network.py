"""The textbook's view of a network: theta matrices, activations, deltas, cost and gradient."""

import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar

from ann_accel import backends
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.architecture import Architecture
from ann_accel.core.layers import Dense
from ann_accel.core.losses import LOSSES
from ann_accel.core.optimizers import SGD
from ann_accel.core.readouts import Readout
from ann_accel.core.schedules import Schedule
from ann_accel.core.sequential import Sequential, multilayer
from ann_accel.data.matrices import as_matrix, for_precision, refuse_masked
from ann_accel.data.resident import all_to_host, host_array, to_host
from ann_accel.data.targets import as_weights, check_weights
from ann_accel.datasets.columns import Columns
from ann_accel.datasets.dataset import ArrayDataset
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.reader import Reader
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.fit import train
from ann_accel.training.gradient import FullGradient, on_device
from ann_accel.training.predictor import FittedNetwork, Predictor
from ann_accel.training.problem import Problem
from ann_accel.training.state import HostArrays, Parameters, TrainState, initial_parameters

_FLOAT64 = np.dtype(np.float64)
EVALUATIONS_PER_ITERATION = 25  # more than a line search can use, so that max_iter decides


class _InputUnits(Columns):
    """A `Network` knows how many columns it takes, and nothing of their names."""

    def check(self, given: Any, width: int) -> None:
        if width != self.count:
            raise ValueError(
                f"X has {width} columns, but the network takes {self.count}. "
                "It adds the bias unit itself."
            )


class Network:
    """A multilayer network as the textbook writes it, in float64.

    Parameters
    ----------
    layers : sequence of matrices, or of int
        The theta matrices. Theta j has shape (s[j + 1], s[j] + 1), with the bias in column 0.
        Or the sizes s of all layers, inputs included, for random weights.
    activation : str, default="logistic"
        Any of `MLPClassifier`'s, or "sign". That makes every unit, outputs too, a threshold unit
        that gives 1 for a positive sum and -1 otherwise. It has no cost or gradient.
    loss : str, default="one_vs_all"
        The cost, which also sets the outputs: "one_vs_all" and "logistic_squared_error" on
        logistic outputs, "log_loss" on a softmax, or any of `MLPRegressor`'s at its default
        settings.
    backend, jit, n_threads
        As for `MLPClassifier`.
    random_state : int, RandomState or None, default=None
        Seeds the random weights.

    Attributes
    ----------
    thetas : list of ndarray
        The weights. They may be edited.
    costs : list of float
        The cost before each descent step, or after each L-BFGS iteration, of the last `fit`.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        activation: str = "logistic",
        loss: str = "one_vs_all",
        *,
        backend: str = "cpu",
        jit: bool | str = "auto",
        n_threads: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.activation, self.loss = activation, loss
        self.backend, self.jit, self.n_threads = backend, jit, n_threads
        self.costs: list[float] = []
        self._check_names()
        self._backend()  # A backend that cannot run is refused now.
        layers = all_to_host(layers)
        if all(np.isscalar(size) for size in layers):
            if len(layers) < 2 or not all(isinstance(n, Integral) and int(n) > 0 for n in layers):
                raise ValueError(f"layers needs two or more whole, positive sizes, not {layers}.")
            network, random = (
                self._network(list(map(int, layers))),
                check_random_state(random_state),
            )
            self.thetas = _thetas(network, initial_parameters(network, random, _FLOAT64, "layers"))
        else:
            self.thetas = list(layers)
            self.thetas = _thetas(*self._fitted())
        if LOSSES[loss].output == "softmax" and self.sizes[-1] == 1:
            raise ValueError('A softmax over one output is always 1. Use loss="one_vs_all".')

    def __repr__(self) -> str:
        return f"Network({self.sizes}, activation={self.activation!r}, loss={self.loss!r})"

    @property
    def sizes(self) -> list[int]:
        """The number of units in each layer, inputs first, without bias units."""
        return [host_array(self.thetas[0]).shape[1] - 1, *map(len, self.thetas)]

    def forward(self, X: Any) -> NDArray[np.float64]:
        """Return the outputs, with a row for each row of X."""
        fitted, backend = FittedNetwork(*self._fitted()), self._backend()
        inputs = _inputs(X, fitted.network, backend)
        return Predictor([fitted], backend).predict(self._output_function(), inputs)

    def activations(self, X: Any) -> list[NDArray[np.float64]]:
        """Return every layer's activations, from X itself to the outputs, without bias units."""
        (network, parameters), backend = self._fitted(), self._backend()
        inputs = _inputs(X, network, backend)
        with on_device(backend, [*parameters.values()], inputs) as (xp, weights, (X,)):
            logits, hidden, *_ = network.forward(xp, weights, X)
            later = map(backend.library.download, [*hidden, self._output_function()(xp, logits)])
            return [to_host(inputs.X).astype(_FLOAT64), *later]

    def deltas(self, X: Any, Y: Any) -> list[NDArray[np.float64]]:
        """Return dcost/dz of each row's own cost, for every layer after the inputs."""
        (_, examples, _, config, context), parameters = self.as_problem(X, Y)
        network, download = self._network(self.sizes), context.backend.library.download
        with on_device(context.backend, [*parameters.values()], examples) as (xp, weights, (X, Y)):
            forward = network.forward(xp, weights, X)
            _, delta = config.loss.evaluate(xp, forward.logits, Y, config.loss_setting)
            pairs = zip(network.layers, network.errors(xp, forward, delta), strict=True)
            return [download(error) for layer, error in pairs if isinstance(layer, Dense)]

    def cost(self, X: Any, Y: Any, alpha: float = 0.0) -> float:
        """Return the mean cost of the m rows, plus alpha / 2m times the squared weights."""
        return self._evaluate(X, Y, alpha)[0]

    def gradient(self, X: Any, Y: Any, alpha: float = 0.0) -> list[NDArray[np.float64]]:
        """Return the gradient of `cost` by back-propagation, shaped like `thetas`."""
        return self._evaluate(X, Y, alpha)[1]

    def fit(
        self,
        X: Any,
        Y: Any,
        alpha: float = 0.0,
        *,
        solver: str = "lbfgs",
        max_iter: int = 400,
        learning_rate: float = 1.0,
        tol: float = 1e-5,
    ) -> Self:
        """Lower `cost`, starting from the current weights.

        solver="gd" takes exactly `max_iter` steps of gradient descent at `learning_rate`.
        solver="lbfgs" stops sooner once no entry of the gradient exceeds `tol`, and warns if
        it stops for another reason. After an error or an interrupt, the weights are as they were.
        """
        check_scalar(max_iter, "max_iter", Integral, min_val=1)
        if not (0 < learning_rate < np.inf and tol >= 0):
            raise ValueError(f"{learning_rate=} must be positive, and {tol=} must not be negative.")
        if solver not in ("lbfgs", "gd"):
            raise ValueError(f'solver must be "lbfgs" or "gd", not {solver!r}.')
        (network, examples, _, config, context), parameters = self.as_problem(X, Y, alpha=alpha)
        config = config._replace(
            optimizer=SGD if solver == "gd" else None,
            schedule=Schedule(learning_rate),
            batch_size=examples.n_rows,
            max_iter=max_iter,
            max_fun=EVALUATIONS_PER_ITERATION * max_iter,
            tol=tol,
            advice="Scale the data." + " Otherwise, lower learning_rate." * (solver == "gd"),
        )
        state = TrainState(check_random_state(None), parameters)  # Nothing is drawn.
        train(network, ArrayDataset(examples), config, state, context)
        self.thetas, self.costs = _thetas(network, state.parameters), state.history.losses
        if solver == "lbfgs" and state.history.warning:
            warnings.warn(state.history.warning, ConvergenceWarning, stacklevel=2)
        return self

    def as_problem(
        self, X: Any, Y: Any, sample_weight: Any = None, alpha: float = 0.0
    ) -> tuple[Problem, Parameters]:
        """Return the cost on X and Y as the trainer takes it, and the weights."""
        (network, parameters), backend = self._fitted(), self._backend()
        X, loss = _inputs(X, network, backend).X, LOSSES[self.loss]
        if ACTIVATIONS[self.activation].slope is None:
            raise ValueError(f'activation="{self.activation}" is forward only: it has no gradient.')
        if not 0 <= alpha < np.inf:
            raise ValueError(f"alpha must be finite and not negative, not {alpha}.")
        Y = _targets(Y, (X.shape[0], network.sizes[-1]), loss.output)
        examples = Examples(X, Y, as_weights(sample_weight, len(Y)))
        check_weights(examples.weight)
        setting = loss.setting[1] if loss.setting else 0.0
        config = TrainConfig(loss, setting, alpha=float(alpha), dtype=_FLOAT64)
        return Problem(network, examples, _FLOAT64, config, Context(backend)), parameters

    def _evaluate(self, X: Any, Y: Any, alpha: float) -> tuple[float, HostArrays]:
        problem, parameters = self.as_problem(X, Y, alpha=alpha)
        with FullGradient(problem) as full_gradient:
            cost, gradient = full_gradient([*parameters.values()])
        return cost, _thetas(problem.network, dict(zip(parameters, gradient, strict=True)))

    def _backend(self) -> backends.Backend:
        return backends.select(self.backend, self.jit, self.n_threads, None, True)

    def _check_names(self) -> None:
        if self.activation in ACTIVATIONS and self.loss in LOSSES:
            return
        name = "loss" if self.activation in ACTIVATIONS else "activation"
        table = LOSSES if name == "loss" else ACTIVATIONS
        raise ValueError(f"{name} must be one of {list(table)}, not {getattr(self, name)!r}.")

    def _network(self, sizes: list[int]) -> Sequential:
        self._check_names()
        return multilayer(tuple(sizes), ACTIVATIONS[self.activation])

    def _output_function(self) -> Readout:
        activation = ACTIVATIONS[self.activation]
        return (
            OUTPUTS[LOSSES[self.loss].output].function if activation.slope else activation.function
        )

    def _fitted(self) -> tuple[Sequential, Parameters]:
        """Return the network that the thetas make as they stand, for users may have edited them."""
        weights: HostArrays = []
        biases: HostArrays = []
        for j, entry in enumerate(self.thetas):
            theta = np.asarray(as_matrix(entry, f"thetas[{j}]"), _FLOAT64)
            columns = len(biases[-1]) + 1 if biases else max(2, theta.shape[1])
            if theta.shape[1] != columns:
                raise ValueError(
                    f"thetas[{j}] has {theta.shape[1]} columns, but needs {columns}: "
                    "one for the bias and one for each unit of the layer before."
                )
            weights.append(theta[:, 1:].T)
            biases.append(theta[:, 0])
        network = self._network([len(weights[0]), *map(len, biases)])
        return network, network.ungrouped(weights + biases) or {}


def _inputs(X: Any, network: Architecture, backend: backends.Backend) -> Examples:
    inputs = Reader(backend, _InputUnits("Network", count=network.sizes[0])).inputs(X)
    return inputs if inputs.X.dtype is _FLOAT64 else Examples(for_precision(inputs.X, _FLOAT64))


def _targets(Y: Any, shape: tuple[int, int], output: str) -> NDArray[Any]:
    Y = host_array(Y)
    refuse_masked(Y, "Y")
    Y = as_matrix(np.reshape(Y, (-1, 1)) if np.ndim(Y) == 1 else Y, "Y")
    if Y.shape != shape:
        raise ValueError(f"Y has shape {Y.shape}, not {shape}. Classes must be one-hot encoded.")
    Y = Y if isinstance(Y, np.ndarray) else Y.toarray()
    if output != "identity" and (Y.min() < 0 or (output != "exp" and Y.max() > 1)):
        raise ValueError(
            f"Y runs from {Y.min()} to {Y.max()}, which {output} outputs cannot reach."
        )
    if output == "softmax" and not np.allclose(Y.sum(axis=1), 1):
        raise ValueError('With loss="log_loss", each row of Y must sum to one.')
    return Y


def _thetas(network: Architecture, parameters: Parameters) -> HostArrays:
    groups = network.grouped(parameters)
    pairs = zip(groups["bias"], groups["weights"], strict=True)
    return [np.column_stack([bias, weights.T]) for bias, weights in pairs]
