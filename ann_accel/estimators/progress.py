"""Connects the trainer's callback to scikit-learn's callbacks."""

from collections.abc import Callable
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.callback import FitCallback

from ann_accel.estimators import sklearn_compat
from ann_accel.estimators.parameters import FitArguments, NetworkParameters
from ann_accel.process_group import ProcessGroup
from ann_accel.training.callbacks import ProgressLog
from ann_accel.training.context import Deadline
from ann_accel.training.state import Parameters, TrainState


class FitProgress(ProgressLog):
    """Follows one call to `fit` or `partial_fit` of an `estimator`, whose `settings` are fixed."""

    make_model: Callable[[Parameters], BaseEstimator]  # returns the model as it stands

    def __init__(
        self,
        estimator: BaseEstimator,
        settings: NetworkParameters,
        call: FitArguments,
        group: ProcessGroup,
    ) -> None:
        self.deadline = Deadline(settings.max_time)
        elapsed = None if call.is_partial else self.deadline.elapsed_share
        unit = "iteration" if settings.solver == "lbfgs" else "epoch"
        super().__init__(settings.verbose and not group.rank, settings.n_ensemble, elapsed, unit)
        self._fit: Any = None  # scikit-learn's context, which costs a tenth of a small call
        if sklearn_compat.has_callbacks(estimator):
            method, epochs = ("partial_fit", 1) if call.is_partial else ("fit", settings.max_iter)
            hooks = sklearn_compat.hook_arguments(estimator, method, call.data, call.validation)
            self._at_begin, self._at_end = hooks
            self._fit = sklearn_compat.callback_context(estimator, int(epochs * self.networks))
            self.is_thread_safe = False

    def __enter__(self) -> Self:
        if self._fit is not None:
            self._fit.call_on_fit_task_begin(**self._at_begin)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        super().__exit__(kind, *exception)
        if self._fit is not None and not kind:
            self._fit.call_on_fit_task_end(**self._at_end, reconstruction_attributes={})

    def on_epoch_begin(self) -> None:
        if self._fit is not None:
            self._epoch = self._fit.subcontext(task_name="epoch")
            self._epoch.call_on_fit_task_begin(**self._at_begin)

    def on_epoch_end(self, state: TrainState, parameters: Callable[[], Parameters]) -> bool:
        super().on_epoch_end(state, parameters)
        return self._fit is not None and self._epoch.call_on_fit_task_end(
            **self._at_end, reconstruction_attributes=lambda: vars(self.make_model(parameters()))
        )


class EpochCallback(FitCallback):
    """A scikit-learn callback that calls one function after each epoch.

    Parameters
    ----------
    function : callable
        It takes a copy of the model as it then stands, and returns True to stop training.

    Examples
    --------
    >>> model = MLPClassifier().set_callbacks(EpochCallback(lambda now: now.loss_ < 0.1))
    """

    def __init__(self, function: Callable[[Any], bool | None]) -> None:
        self.function = function

    def setup(self, estimator: Any, context: Any) -> None:
        """Nothing needs setting up."""

    teardown = on_fit_task_begin = setup

    def on_fit_task_end(
        self, estimator: Any, context: Any, *, fitted_estimator: Any = None
    ) -> bool:
        return context.task_name == "epoch" and bool(self.function(fitted_estimator))
