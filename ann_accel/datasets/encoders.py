"""The two target encoders. Each turns y into the matrix that a loss takes, and back again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.core import readouts
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.losses import LOSSES, Loss
from ann_accel.core.readouts import ClassReadouts, Readout
from ann_accel.data.labels import encode, find_classes, resolve_classes
from ann_accel.data.metrics import r2_of_matrices
from ann_accel.data.resident import look_up, own_device, to_host
from ann_accel.data.targets import as_targets

Matrix = NDArray[Any]

# The entry of `LOSSES` for each of a classifier's losses, where its outputs are logistic.
CLASSIFIER_LOSSES = {
    "log_loss": "one_vs_all",
    "one_vs_all": "one_vs_all",
    "squared_error": "logistic_squared_error",
}


@dataclass
class RegressionEncoder:
    """Makes y a matrix of numbers, with a column for each output."""

    loss_name: str = "squared_error"
    n_outputs: int = 0

    @property
    def loss(self) -> Loss:
        return LOSSES[self.loss_name]

    def fit_encode(self, y: Matrix, all_labels: Matrix | None = None) -> Matrix:
        y = self.encode(y)
        self.n_outputs = y.shape[1]
        return y

    def encode(self, y: Matrix) -> Matrix:
        y = as_targets(y)
        if self.loss_name == "poisson" and y.min() < 0:
            raise ValueError(f'loss="poisson" takes no negative targets, but y holds {y.min()}.')
        return y

    @staticmethod
    def decode(outputs: Any) -> Any:
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    as_given = decode

    @staticmethod
    def decision(output: str) -> Readout:
        """Users of scikit-learn may set the `output` function to a hidden layer's activation."""
        return (OUTPUTS.get(output) or ACTIVATIONS[output]).function

    score = staticmethod(r2_of_matrices)


@dataclass
class ClassEncoder:
    """Makes y one column of class numbers, or a matrix of zeros and ones if it is multilabel.

    Parameters
    ----------
    loss_name : str
        A key of `CLASSIFIER_LOSSES`.
    classes : ndarray or None
        The sorted labels, if an earlier call has fixed them.
    is_multilabel, is_sparse : bool
        Whether the first y had a column for each label, and was a sparse matrix.
    is_partial : bool
        Whether y may lack some of the classes, as it may in `partial_fit`.
    listed : array-like or None
        The `classes` argument of `partial_fit`.
    allows_multilabel : bool
    """

    loss_name: str = "log_loss"
    classes: Any = None
    is_multilabel: bool = False
    is_sparse: bool = False
    is_partial: bool = False
    listed: Any = None
    allows_multilabel: bool = True

    @property
    def n_outputs(self) -> int:
        """Two classes share one output."""
        return len(self.classes) if self.is_multilabel or len(self.classes) > 2 else 1

    @property
    def loss(self) -> Loss:
        is_softmax = self.loss_name == "log_loss" and self.n_outputs > 1 and not self.is_multilabel
        return LOSSES["log_loss" if is_softmax else CLASSIFIER_LOSSES[self.loss_name]]

    def fit_encode(self, y: Matrix, all_labels: Matrix | None = None) -> Matrix:
        """Learn or check the classes, and encode y. If it is only a part, pass `all_labels`."""
        own = find_classes(y)
        found = own if all_labels is None else all_labels
        is_new, listed = self.classes is None, self.listed
        if is_new:
            self.is_multilabel = y.ndim == 2 and self.allows_multilabel
        self._check_shape(y)
        if self.is_multilabel and listed is not None:
            listed = found if is_new else None
        self.classes = resolve_classes(self.classes, found, listed, self.is_partial)
        if self.is_multilabel and y.shape[1] != len(self.classes):
            raise ValueError(
                f"The model was fitted with {len(self.classes)} labels, but y's columns hold "
                f"{y.shape[1]}."
            )
        return encode(y, own, self.classes)

    def encode(self, y: Matrix) -> Matrix:
        self._check_shape(y)
        return encode(y, find_classes(y), self.classes)

    def _check_shape(self, y: Matrix) -> None:
        if y.ndim == 2 and not self.allows_multilabel:
            raise ValueError(f"y should be a 1d array of classes, not of shape {y.shape}.")
        if self.is_multilabel != (y.ndim == 2):
            kind = "several labels" if self.is_multilabel else "one class"
            raise ValueError(f"The model was fitted with {kind} a row, but y has shape {y.shape}.")

    def decode(self, decisions: Any) -> Any:
        """Return the labels for encoded targets or decisions, which may be on a GPU."""
        if not self.is_multilabel:
            return look_up(self.classes, decisions[:, 0])
        labels = look_up(np.arange(2), decisions)
        return scipy.sparse.csr_matrix(to_host(labels)) if self.is_sparse else labels

    def as_given(self, y: Matrix) -> Matrix:
        """Return encoded targets as labels, in a dense array."""
        return y if self.is_multilabel else self.classes[y[:, 0]]

    def decode_probabilities(self, p: Any) -> Any:
        with own_device(p):
            decisions = p > 0.5 if self.is_multilabel else p.argmax(axis=1)[:, None]
        return self.decode(decisions)

    def readouts(self, output: str) -> ClassReadouts:
        """Return the functions of the logits that go with the network's `output` function."""
        if self.is_multilabel:
            return readouts.MULTILABEL
        if len(self.classes) == 2:
            return readouts.BINARY
        return readouts.SOFTMAX if output == "softmax" else readouts.ONE_VS_ALL

    def decision(self, output: str) -> Readout:
        return self.readouts(output).decision

    @staticmethod
    def score(y: Matrix, decisions: Matrix, weight: Matrix | None) -> float:
        """Return the accuracy of encoded decisions."""
        return float(np.average((y == decisions).all(axis=1), weights=weight))


def two_sided(p: Any) -> Matrix:
    """Spread a single output over the columns of two classes, as 1 - p and p."""
    p = to_host(p)
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p


Encoder = ClassEncoder | RegressionEncoder
