"""`scoring`: how a model's validation rows are judged."""

from collections.abc import Callable
from typing import Any

from sklearn.metrics import get_scorer

from ann_accel.training.examples import Examples
from ann_accel.training.problem import Parameters, Problem
from ann_accel.training.split import Rows
from ann_accel.training.validation import Validation


def validation_for(
    model: Any, problem: Problem, given: Examples, ready: Examples, rows: Rows | None
) -> Validation:
    """`given` holds the rows as the user knows them, and `ready` as steps take them."""
    targets = slice(None) if rows is None else ready.target_rows(rows)
    y, weight = ready.y[targets], None if ready.weight is None else ready.weight[targets, 0]
    # A loss with a kink aims at something other than the mean, which is what R² rewards.
    scoring = model.scoring or ("loss" if problem.model.loss.piece else None)
    scorer = None
    if scoring not in (None, "loss"):
        scorer = _bound(
            model, get_scorer(scoring), given if rows is None else given.subset(rows), weight
        )

    def score(outputs: Any, loss: float, parameters: Parameters) -> float:
        if scorer:
            return scorer(parameters)
        return -loss if scoring else model._metric(y, outputs, weight)

    return Validation(ready, rows, model._decision(), score, model.early_stopping)


def _bound(model: Any, scorer: Any, held: Examples, weight: Any) -> Callable[[Parameters], float]:
    X, y = model._as_given(held), model._for_metrics(held.y)
    weights = {} if weight is None else {"sample_weight": weight}

    def score(parameters: Parameters) -> float:
        candidate = model._copy(without={"feature_names_in_"})
        candidate._keep_parameters(parameters)
        candidate._answers_flat = True
        return scorer(candidate, X, y, **weights)

    return score
