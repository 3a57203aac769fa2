"""Update rules: a schedule of rates, and an optimiser with the settings that it takes."""

from typing import Any, NamedTuple

import numpy as np

from ann_accel.core import optimizers
from ann_accel.training.record import Memory

RATE_CUT, SMALLEST_RATE = 5.0, 1e-6  # for the adaptive schedule


class Schedule(NamedTuple):
    rate: float
    kind: str = "constant"
    power: float = 0.5  # of "invscaling"
    period: int = 1  # of "cosine", in epochs

    def rates(self, memory: Memory, first_rows: Any, n_rows: int) -> Any:
        """Return the rates of the batches that start so far into an epoch of `n_rows`."""
        if self.kind == "cosine":
            progress = (memory.epochs % self.period + first_rows / n_rows) / self.period
            return optimizers.cosine_rate(np, self.rate, progress)
        if self.kind == "invscaling":
            return optimizers.inverse_scaling_rate(self.rate, self.power, memory.samples)
        return self.rate / RATE_CUT ** (memory.cuts if self.kind == "adaptive" else 0)

    def cut_rate(self, cuts: int) -> float | None:
        """Return the rate after one more cut, or None if training should stop instead."""
        rate = self.rate / RATE_CUT**cuts
        return rate / RATE_CUT if self.kind == "adaptive" and rate > SMALLEST_RATE else None


class Adam(NamedTuple):
    beta_1: float
    beta_2: float
    epsilon: float

    @property
    def optimizer(self) -> optimizers.Optimizer:
        return optimizers.ADAM

    def settings(self, rates: Any, updates: Any) -> tuple[Any, ...]:
        """Return the settings of the updates with these numbers, which start at one."""
        return optimizers.adam_rate(rates, self.beta_1, self.beta_2, updates), *self


class Momentum(NamedTuple):
    momentum: float = 0.0
    nesterov: bool = False

    @property
    def optimizer(self) -> optimizers.Optimizer:
        return optimizers.NESTEROV if self.nesterov else optimizers.SGD

    def settings(self, rates: Any, updates: Any) -> tuple[Any, ...]:
        return rates, self.momentum


class Rule(NamedTuple):
    method: Adam | Momentum
    schedule: Schedule
    batch_size: int
    weight_decay: float = 0.0
    clip_norm: float | None = None
