"""The arguments of a call to `fit` or `partial_fit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple


@contextmanager
def in_validation_set() -> Iterator[None]:
    """Make errors say which data they are about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the validation set: {error}") from error


class Call(NamedTuple):
    data: tuple[Any, Any, Any]  # X, y, sample_weight
    validation: tuple[Any, Any, Any] = (None, None, None)
    partial: bool = False
    classes: Any = None
    checkpoint: Any = None
    checkpoint_seconds: float = 60.0
    comm: Any = None

    @property
    def validates(self) -> bool:
        return self.validation[0] is not None

    def check_validation(self) -> None:
        X_val, y_val, _ = self.validation
        if (X_val is None or y_val is None) and any(part is not None for part in self.validation):
            raise ValueError("A validation set needs both X_val and y_val.")

    def check(self, model: Any) -> None:
        """Refuse arguments and settings that do not go together."""
        self.check_validation()
        seconds = self.checkpoint_seconds
        if not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise ValueError(f"checkpoint_seconds must be a number, not negative: {seconds!r}.")
        if self.partial and model.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        batched = {
            "dropout": model.dropout,
            "weight_decay": model.weight_decay,
            "X_val": self.validates,
            "checkpoint": self.checkpoint is not None,
        }
        if model.solver == "lbfgs" and (names := [name for name, on in batched.items() if on]):
            raise ValueError(f'{names[0]} needs solver="adam" or "sgd": L-BFGS has no epochs.')
        if model.weight_decay * model.learning_rate_init >= 1:
            raise ValueError(
                "weight_decay * learning_rate_init must be below 1, or no weight lasts."
            )
