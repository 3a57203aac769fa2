"""Update rules: an optimiser, with the settings that it takes at each step."""

from typing import Any, NamedTuple

from ann_accel.core import optimizers

RATE_CUT, SMALLEST_RATE = 5.0, 1e-6  # for the adaptive schedule


class Adam(NamedTuple):
    rate: float
    beta_1: float
    beta_2: float
    epsilon: float

    @property
    def optimizer(self) -> optimizers.Optimizer:
        return optimizers.ADAM

    def settings(self, updates: Any, samples: int, cuts: int) -> tuple[Any, ...]:
        """Return the settings of the updates with these numbers, which start at one."""
        return optimizers.adam_rate(self.rate, self.beta_1, self.beta_2, updates), *self[1:]

    def cut_rate(self, cuts: int) -> float | None:
        return None


class Descent(NamedTuple):
    rate: float
    momentum: float = 0.0
    nesterov: bool = False
    schedule: str = "constant"
    power: float = 0.5

    @property
    def optimizer(self) -> optimizers.Optimizer:
        return optimizers.NESTEROV if self.nesterov else optimizers.SGD

    def settings(self, updates: Any, samples: int, cuts: int) -> tuple[Any, ...]:
        if self.schedule == "invscaling":
            return optimizers.inverse_scaling_rate(self.rate, self.power, samples), self.momentum
        return self.rate / RATE_CUT ** (cuts if self.schedule == "adaptive" else 0), self.momentum

    def cut_rate(self, cuts: int) -> float | None:
        """Return the rate after one more cut, or None if training should stop instead."""
        rate = self.rate / RATE_CUT**cuts
        return rate / RATE_CUT if self.schedule == "adaptive" and rate > SMALLEST_RATE else None


Rule = Adam | Descent
