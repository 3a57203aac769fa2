"""Plots, in the style of scikit-learn's `Display` classes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ann_accel.data.resident import all_to_host
from ann_accel.network import Network

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LOGARITHMIC_FROM = 30  # A curve that falls by more than this factor is flat on a linear axis.
MARKED_EPOCHS = 15  # Curves up to this length get markers, since one point makes no line.


class LossCurveDisplay:
    """The training and validation loss of each epoch. It needs the `plot` extra.

    Parameters
    ----------
    loss : sequence of float
    validation_loss : sequence of float, optional
        If it is shorter than `loss`, it covers the last epochs.
    best_epoch : int, optional
        The epoch, counted from one, whose weights early stopping kept.

    Attributes
    ----------
    lines_ : list of matplotlib artists
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    """

    def __init__(
        self,
        *,
        loss: Sequence[float],
        validation_loss: Sequence[float] | None = None,
        best_epoch: int | None = None,
    ) -> None:
        self.loss, self.validation_loss = all_to_host(loss), all_to_host(validation_loss)
        self.best_epoch = best_epoch

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator | Network, *, ax: "Axes | None" = None, **line_kw: Any
    ) -> Self:
        """Plot a fitted estimator's curves or a `Network`'s costs. See `plot` for the options."""
        if isinstance(estimator, Network):
            if not estimator.costs:
                raise ValueError("The network has no costs to plot: fit has taken no step yet.")
            display = cls(loss=estimator.costs).plot(ax, **line_kw)
            display.ax_.set(xlabel="Iteration", ylabel="Cost")
            return display
        check_is_fitted(estimator)
        if hasattr(estimator, "estimators_"):
            raise ValueError("An ensemble has a loss curve for each member. Plot its estimators_.")
        if not getattr(estimator, "loss_curve_", None):
            raise ValueError(
                f"This {type(estimator).__name__} has no loss_curve_. {_remedy(estimator)}"
            )
        loss, best_epoch = estimator.loss_curve_, None
        scores = (estimator.validation_scores_ or [])[-estimator.n_iter_ :]
        if estimator.best_loss_ is None and estimator.best_validation_score_ in scores:
            earlier = len(loss) - len(scores)
            best_epoch = earlier + scores.index(estimator.best_validation_score_) + 1
        held_out = getattr(estimator, "validation_loss_curve_", None)
        if estimator.best_validation_score_ is None:  # Any such curve is from an earlier call.
            held_out = None
        return cls(loss=loss, validation_loss=held_out, best_epoch=best_epoch).plot(ax, **line_kw)

    def plot(self, ax: "Axes | None" = None, **line_kw: Any) -> Self:
        """Draw on these axes, or on a new figure. `line_kw` goes to matplotlib's `plot`."""
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise ImportError(
                'Plots need matplotlib. In a checkout: pip install ".[plot]"'
            ) from error
        self.ax_ = ax = ax or pyplot.subplots(layout="constrained")[1]
        self.figure_ = ax.figure
        self.lines_ = []
        last = len(self.loss)
        marker = "." if last <= MARKED_EPOCHS else ""
        for label, curve in (("Training", self.loss), ("Validation", self.validation_loss)):
            if curve is not None:
                style: dict[str, Any] = {"label": label, "marker": marker} | line_kw
                self.lines_ += ax.plot(range(last + 1 - len(curve), last + 1), curve, **style)
        if self.best_epoch:
            label = f"Best epoch ({self.best_epoch})"
            self.lines_.append(ax.axvline(self.best_epoch, color="gray", ls=":", label=label))
        if max(self.loss) > LOGARITHMIC_FROM * min(self.loss) > 0:
            ax.set_yscale("log")
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5]))
        ax.set(xlabel="Epoch", ylabel="Loss")
        ax.legend()
        return self


def _remedy(estimator: BaseEstimator) -> str:
    """Return advice on how to see the losses of a model that has no loss curve."""
    if getattr(estimator, "solver", None) == "lbfgs" and hasattr(estimator, "coefs_"):
        return 'L-BFGS keeps none. Fit it with solver="adam" or "sgd".'
    if hasattr(estimator, "networks_"):
        return "It keeps only validation_loss_. With verbose=True, fit shows each epoch's loss."
    return "Only a multilayer or recurrent estimator has one. If this model wraps one, pass that."
