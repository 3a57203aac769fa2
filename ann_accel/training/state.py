"""What training has achieved. It is kept current, so that an interrupt loses little."""

import math
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ann_accel.core.architecture import Architecture
from ann_accel.data import memory
from ann_accel.data.matrices import UNTHREADED_NUMBERS, is_surely_finite
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.datasets.sampler import RandomSource, SamplerState

# By full name, in the network's order. The arrays are replaced, and never modified.
Parameters: TypeAlias = dict[str, NDArray[Any]]
HostArrays: TypeAlias = list[NDArray[Any]]

# The weights and Adam's two moments, in the backend and again in the model, and the first weights.
COPIES_IN_TRAINING = 7
SURELY_FITS_BYTES = 256 << 20


@dataclass
class OptimizerState:
    """What the optimiser, its schedule and the stopping rules carry from one call to the next."""

    moments: dict[str, HostArrays] = field(default_factory=dict)  # by name, for each parameter
    updates: int = 0
    samples: int = 0
    epochs: int = 0  # since the schedule began
    dropout_seed: int = 0  # 0 before its first use
    first_loss: float = 0.0  # of the very first batch, but at least one; 0 before that
    rate_cuts: int = 0  # by the adaptive schedule
    score_to_beat: float = -math.inf  # the best validation score, or negated loss
    stale_epochs: int = 0  # since one beat it
    weight_spread: tuple[float, ...] = ()  # a `WeightSpread` of the sample weights so far

    def for_next_call(self, samples: int, continues_schedule: bool) -> "OptimizerState":
        """Return a copy. Unless it `continues_schedule`, the schedule and patience start again."""
        if continues_schedule:
            fields: dict[str, Any] = vars(self) | {"samples": samples}
            return OptimizerState(**fields)
        return OptimizerState(
            self.moments, self.updates, samples, 0, self.dropout_seed, self.first_loss
        )


@dataclass
class History:
    """What has happened in one call."""

    losses: list[float] = field(default_factory=list)  # of each epoch, or L-BFGS iteration
    scores: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    final_loss: float | None = None  # where L-BFGS ended
    best_parameters: HostArrays | None = None  # under early stopping
    best_score: float = -math.inf
    has_updated: bool = False  # whether the parameters have changed
    was_cut_short: bool = False  # whether time ran out within the last epoch
    was_stopped: bool = False  # by a callback
    is_finished: bool = False  # whether a stopping rule or a callback has ended training
    # A resumed fit has to round as the first did. These decide whether it is compiled.
    earlier_samples: int | None = None
    is_compiled: bool = False
    warning: str | None = None  # why the solver stopped, unless it converged


@dataclass
class TrainState:
    """A network's parameters with all that training them further takes. `train` modifies it."""

    random: RandomSource  # of the first weights, the validation split and the shuffles
    parameters: Parameters = field(default_factory=dict)  # empty: to be drawn
    optimizer: OptimizerState = field(default_factory=OptimizerState)
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    history: History = field(default_factory=History)
    n_rows: int = 0  # that the last call trained on, over all ranks
    warnings: list[Warning] = field(default_factory=list)  # to give once the result is kept

    def arrays(self) -> HostArrays:
        """Return the parameters and then each moment's arrays, as a training step takes them."""
        return [*self.parameters.values(), *chain.from_iterable(self.optimizer.moments.values())]


class ResumeState(NamedTuple):
    """What a fitted model keeps, so that a later call goes on as one longer call would have."""

    optimizer: OptimizerState
    sampler: SamplerState
    random_state: Any  # the model's parameter; a new one starts new draws

    def for_saving(self) -> dict[str, Any]:
        return {"optimizer": vars(self.optimizer), "sampler": self.sampler.for_saving()}

    @classmethod
    def from_saved(cls, saved: dict[str, Any], random_state: Any) -> "ResumeState":
        optimizer, sampler = OptimizerState(**saved["optimizer"]), SamplerState(**saved["sampler"])
        return cls(optimizer, sampler, random_state)


def initial_parameters(
    network: Architecture,
    random: np.random.RandomState,
    dtype: np.dtype[Any],
    argument: str = "hidden_layer_sizes",
) -> Parameters:
    """Draw a network's parameters. `argument` is what the user called its sizes."""
    needed = network.size * dtype.itemsize * COPIES_IN_TRAINING
    if needed > SURELY_FITS_BYTES and needed > memory.usable():
        raise ValueError(
            f"{argument} gives layers of {network.sizes} units. Training their {network.size:,} "
            f"weights needs {needed >> 30:,} GiB, and this process may use "
            f"{memory.usable() >> 30:,} GiB."
        )
    drawn = ((name, network.initial(random.uniform, name)) for name in network.parameters)
    return {name: array.astype(dtype, copy=False) for name, array in drawn}


def zeros(network: Architecture, dtype: np.dtype[Any]) -> HostArrays:
    """Return read-only zeros that are shaped like the parameters, and take no memory."""
    return [np.broadcast_to(dtype.type(0), shape) for shape in network.shapes]


def all_finite(arrays: HostArrays) -> bool:
    if len(arrays) > 2 and sum([array.size for array in arrays]) <= UNTHREADED_NUMBERS:
        arrays = [np.concatenate(arrays, axis=None)]  # One test is quicker than many.
    return all(is_surely_finite(array) or np.isfinite(array).all() for array in arrays)
