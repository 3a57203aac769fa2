"""The sizes and rates for a table. They follow from its shape, never from a timing."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

TINY_ROWS = 100  # Fewer cannot spare any for validation.
MOST_UNITS = 1024  # that all the bins may add up to, and likewise the one-hot units
# Multiply-adds for all the final networks. Two current cores do as many in about eight seconds.
BUDGET = 1.2e12
UPDATE_ROWS = 24  # An update of the weights takes as long as a pass over so many rows.
FEW_CATEGORIES = 12  # need no target means, since each has its one-hot unit
ROWS_PER_RARE_ROW = 500  # Each so many rows raise by one the rows that a kept value needs.
FEWEST_STEPS = 2048  # that a small table is allowed
FEWEST_EPOCHS, AMPLE_EPOCHS, FEWEST_MEMBERS = 3, 24, 2


class Recipe(NamedTuple):
    bins: int = 32  # for each column of numbers
    categories: int = 256  # that get a one-hot unit, in each column
    fewest_rows: int = 5  # that a category needs for such a unit
    takes_means: bool = True
    dtype: Any = np.float32
    members: int = 8
    folds: int = 8  # 0: no rows are held out
    hidden: tuple[int, ...] = (192, 192)
    epochs: int = 64
    batch: int = 256
    rate: float = 5e-3
    dropout: float = 0.1
    weight_decay: float = 0.7


def fewest_kept(n_rows: int) -> int:
    """Return in how many rows a value has to occur for a model to keep it."""
    return 1 if n_rows < TINY_ROWS else min(2 + n_rows // ROWS_PER_RARE_ROW, Recipe().fewest_rows)


def recipe_for(n_rows: int, n_numbers: int, n_categorical: int) -> Recipe:
    usual = Recipe()
    recipe = usual._replace(
        bins=min(usual.bins, MOST_UNITS // max(n_numbers, 1)),
        categories=min(usual.categories, max(MOST_UNITS // max(n_categorical, 1), 4)),
        batch=int(np.clip(n_rows // 32, 32, usual.batch)),
    )
    if n_rows >= TINY_ROWS:
        epochs = FEWEST_STEPS * recipe.batch / n_rows
        return recipe._replace(epochs=int(np.clip(epochs, usual.epochs, 256)))
    # With nothing left to chance but the first weights, a weight of two is exactly a repeated row.
    return recipe._replace(
        bins=min(recipe.bins, 2),
        fewest_rows=1,
        takes_means=False,
        dtype=np.float64,
        members=2,
        folds=0,
        hidden=(32,),
        batch=TINY_ROWS,
        rate=0.01,
        dropout=0.0,
    )


def within_budget(
    recipe: Recipe, n_rows: int, shape: tuple[int, int], n_outputs: int, chosen: dict[str, Any]
) -> Recipe:
    """Apply the user's choices, and cut the others down. `shape` is that of the fixed layer."""
    recipe = recipe._replace(**chosen)
    first, *others = (a * b for a, b in pairwise([shape[1], *recipe.hidden, n_outputs]))
    per_row = shape[0] * shape[1] + (2 * first + 3 * sum(others)) * (1 + UPDATE_ROWS / recipe.batch)
    affordable = BUDGET / (per_row * n_rows)  # epochs, over all the members
    pairs = int(np.clip(affordable / AMPLE_EPOCHS, FEWEST_MEMBERS, recipe.members)) // 2
    members = chosen.get("members", 2 * pairs)
    epochs = int(np.clip(affordable / max(2 * pairs, 1), FEWEST_EPOCHS, recipe.epochs))
    return recipe._replace(members=members, epochs=chosen.get("epochs", epochs))
