"""The fitted attributes of the network estimators, to and from the trainer's values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from ann_accel.core.architecture import Architecture
from ann_accel.data.resident import to_host
from ann_accel.datasets.dataset import Dataset
from ann_accel.datasets.encoders import ClassEncoder
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.datasets.reader import Reader
from ann_accel.training.config import TrainConfig
from ann_accel.training.predictor import FittedNetwork
from ann_accel.training.state import Parameters, TrainState

Attributes = dict[str, Any]

PARTIAL_FIT_HISTORY = 10_000  # `partial_fit` lets `loss_curve_` grow no longer than this
# The attribute that lists the parameters of each name.
PARAMETERS = {"weights": "coefs_", "bias": "intercepts_", "feedback": "recurrent_coefs_"}
# In the order of the first fields of `Preprocessor`.
PREPROCESSOR = (
    *("fill_values_", "input_mean_", "input_scale_", "target_mean_", "target_scale_"),
    *("_running_inputs", "_running_targets", "_standardized"),
)
# What a new fit must not build on. Other attributes are overwritten, or belong to a subclass.
LEARNED = frozenset(
    (
        *("n_features_in_", "feature_names_in_", "excluded_columns_", "classes_", "target_per_"),
        *("n_dropped_", "estimators_", "t_", "_resume", "loss_", "loss_curve_", "best_loss_"),
        *("validation_scores_", "validation_loss_curve_", "best_validation_score_"),
        *PARAMETERS.values(),
        *PREPROCESSOR,
    )
)
_OF_ALL_MEMBERS = ("n_layers_", "n_outputs_", "n_iter_", "t_")  # An ensemble has the largest.
_NO_PREPROCESSING = Preprocessor(standardizes=False)


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def of_data(reader: Reader, dataset: Dataset) -> Attributes:
    """Return what has been learned of X and y by reading them."""
    columns = reader.columns
    found = {
        "n_features_in_": columns.count,
        "feature_names_in_": columns.names,
        "excluded_columns_": columns.excluded,
        "target_per_": getattr(reader, "target_per", None),
        "n_dropped_": dataset.n_dropped if reader.missing == "drop" else None,
    }
    if isinstance(encoder := dataset.encoder, ClassEncoder):
        found["classes_"] = encoder.classes
        if encoder.allows_multilabel:
            found |= {"_multilabel": encoder.is_multilabel, "_sparse_labels": encoder.is_sparse}
    return _given(found)


def fills(attributes: Attributes) -> bool:
    """Tell whether a fitted model fills in missing values."""
    return (
        attributes.get("missing", "error") != "error" and attributes.get("fill_values_") is not None
    )


def to_preprocessor(attributes: Attributes) -> Preprocessor:
    if not attributes.get("_standardized") and attributes.keys().isdisjoint(PREPROCESSOR[:5]):
        return _NO_PREPROCESSING
    fill_values, *others, standardizes = map(attributes.get, PREPROCESSOR)
    fields = fill_values if fills(attributes) else None, *others, bool(standardizes), None, None
    return Preprocessor._make(fields)


def to_fitted_network(
    attributes: Attributes, build: Callable[[tuple[int, ...]], Architecture]
) -> FittedNetwork:
    """Return the network as it stands, for users may have edited it, after checking its shapes.

    `build` makes the model's kind of network from its layers' sizes.
    """
    get, depth = attributes.get, len(attributes["coefs_"])
    listed = (*attributes["coefs_"], *get("intercepts_", ()), *get("recurrent_coefs_", ()))
    arrays = [a if type(a) is np.ndarray else np.asarray(to_host(a)) for a in listed]
    features, outputs = get("n_features_in_"), get("n_outputs_")
    if 0 < 2 * depth <= len(arrays) and arrays[0].ndim:
        sizes = len(arrays[0]), *[bias.size for bias in arrays[depth : 2 * depth]]
        parameters = (network := build(sizes)).ungrouped(arrays)
        if parameters and features in (None, sizes[0]) and outputs in (None, sizes[-1]):
            return FittedNetwork(network, parameters, to_preprocessor(attributes))
    raise ValueError(
        f"coefs_ and intercepts_ have the shapes {[array.shape for array in arrays]}, which do not "
        f"make this kind of network from {features} features to {outputs} outputs."
    )


def of_network(network: Architecture, parameters: Parameters, state: TrainState) -> Attributes:
    found: Attributes = {
        PARAMETERS[name]: arrays for name, arrays in network.grouped(parameters).items()
    }
    if state.preprocessor is not _NO_PREPROCESSING:
        found |= _given(dict(zip(PREPROCESSOR, state.preprocessor, strict=False)))
    return found | {"n_layers_": len(network.sizes), "n_outputs_": network.sizes[-1]}


def of_history(earlier: Attributes, state: TrainState, config: TrainConfig) -> Attributes:
    """Return the curves and counts of one call, added to those of the `earlier` calls."""
    history, losses = state.history, state.history.losses
    found: Attributes = {"n_iter_": len(losses), "t_": state.optimizer.samples}
    if losses or history.final_loss is not None:
        found["loss_"] = losses[-1] if history.final_loss is None else history.final_loss
    if config.optimizer is None:  # As in scikit-learn, L-BFGS keeps no curves.
        return found
    curve = earlier.get("loss_curve_", [])
    if config.is_partial and len(curve) >= PARTIAL_FIT_HISTORY:
        curve = curve[len(losses) :]
    scores, best_score = earlier.get("validation_scores_"), None
    if config.early_stopping or history.scores:
        scores, best_score = (scores or []) + history.scores, max([-math.inf, *history.scores])
        held_out = earlier.get("validation_loss_curve_", [])
        found["validation_loss_curve_"] = held_out + history.validation_losses
    best = earlier.get("best_loss_") if config.is_partial else None
    lowest = min([math.inf if best is None else best, *losses])
    found["loss_curve_"] = curve + losses
    found["best_loss_"] = None if config.early_stopping else lowest
    return found | {"validation_scores_": scores, "best_validation_score_": best_score}


def of_ensemble(members: list[BaseEstimator]) -> Attributes:
    found = {name: max(getattr(each, name) for each in members) for name in _OF_ALL_MEMBERS}
    return found | {"loss_": float(np.mean([m.loss_ for m in members])), "estimators_": members}
