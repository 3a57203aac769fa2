from typing import Any, NamedTuple

import numpy as np


class Recipe(NamedTuple):
    bins: int = 32
    mean_bins: int = 4
    repeated_share: float = 0.0
    few_categories: int = 12
    few_values: int = 0
    peaks: int = 64
    fewest_rows: int = 5
    prior_rows: float = 10.0
    peak_gain: float = 1.0
    line_gain: float = 0.5
    ramp_gain: float = 2.0
    ramp_power: float = 0.5
    dtype: Any = np.float32
    hidden: tuple = (192, 192)
    activation: str = "relu"
    rate: float = 3e-3
    beta_2: float = 0.95
    dropout: float = 0.15
    weight_decay: float = 0.02
    batch: int = 256
    epochs: int = 30
    members: int = 4
    folds: int = 8
    schedule: str = "cosine"
    init: float = 1.0


def recipe_for(*a):
    return Recipe()


def within_budget(r, *a):
    return r._replace(**a[-1])
