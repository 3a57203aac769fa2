"""The minimisation that a solver is given."""

from typing import Any, NamedTuple

import numpy as np

from ann_accel.core import Scalar
from ann_accel.core.architecture import Architecture
from ann_accel.core.objective import LossScalars, Objective
from ann_accel.datasets.examples import Examples
from ann_accel.training.config import TrainConfig
from ann_accel.training.context import Context
from ann_accel.training.cost_model import Costs, Workload


class Problem(NamedTuple):
    network: Architecture
    examples: Examples  # preprocessed: this rank's rows, or a sample of them if they are streamed
    dtype: np.dtype[Any]  # to compute in
    config: TrainConfig
    context: Context

    @property
    def objective(self) -> Objective:
        return Objective(self.network, self.config.loss, self.config.caps_loss)

    def loss_scalars(self, total_weight: Scalar) -> LossScalars:
        """Return the scalars of a mean over rows that weigh so much in all."""
        config = self.config
        decay = config.alpha / total_weight
        return LossScalars(1 / total_weight, decay, config.loss_setting, config.dropout)

    def workload(self, costs: Costs) -> Workload:
        return Workload(costs, self.network, self.examples, self.dtype)
