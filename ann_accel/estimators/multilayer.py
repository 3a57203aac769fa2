"""What only the multilayer estimators have: their network, and conversion with scikit-learn's."""

import copy
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_regressor
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.architecture import Architecture
from ann_accel.core.sequential import multilayer
from ann_accel.data.resident import all_to_host
from ann_accel.datasets.encoders import ClassEncoder
from ann_accel.estimators import attributes, sklearn_compat
from ann_accel.estimators.network_estimator import NetworkEstimator
from ann_accel.estimators.saving import WEIGHTS

_FITTED = (
    *("coefs_", "intercepts_", "classes_", "n_layers_", "n_outputs_", "out_activation_"),
    *("n_features_in_", "feature_names_in_", "n_iter_", "t_", "loss_", "loss_curve_"),
    *("best_loss_", "validation_scores_", "best_validation_score_"),
)
# These mean the same in both libraries. One that scikit-learn adds might not, whatever its name.
_SHARED_PARAMETERS = (
    *("hidden_layer_sizes", "activation", "solver", "alpha", "batch_size", "learning_rate"),
    *("learning_rate_init", "power_t", "max_iter", "shuffle", "random_state", "tol", "verbose"),
    *("warm_start", "momentum", "nesterovs_momentum", "early_stopping", "validation_fraction"),
    *("beta_1", "beta_2", "epsilon", "n_iter_no_change", "max_fun"),
)
_THEIR_ACTIVATIONS = ("identity", "logistic", "tanh", "relu")


def _copy_fitted(source: BaseEstimator, destination: BaseEstimator) -> None:
    for name in filter(partial(hasattr, source), _FITTED):
        value = getattr(source, name)
        setattr(destination, name, copy.deepcopy(all_to_host(value) if name in WEIGHTS else value))


def _shared_parameters(source: BaseEstimator, theirs: BaseEstimator) -> dict[str, Any]:
    """Return the source's value of each parameter that it has in common with their model."""
    names = (*_SHARED_PARAMETERS, "loss") if is_regressor(theirs) else _SHARED_PARAMETERS
    return {name: getattr(source, name) for name in theirs.get_params() if name in names}


def _refuse_unknown_settings(
    model: BaseEstimator, defaults: dict[str, Any], known: dict[str, Any]
) -> None:
    for name, default in defaults.items():
        value = getattr(model, name, default)
        if not (name in known or repr(value) == repr(default) or np.array_equal(value, default)):
            raise ValueError(
                f"The model has {name}={value!r}, a parameter of scikit-learn's that this version "
                "of ann_accel does not know. If it does not affect predictions, call "
                f"model.set_params({name}={default!r}) first."
            )


class MultilayerEstimator(NetworkEstimator):
    def _make_network(self, sizes: tuple[int, ...], dropout: bool = False) -> Architecture:
        return multilayer(sizes, ACTIVATIONS[self.activation], dropout)

    @classmethod
    def _theirs(cls) -> type[BaseEstimator]:
        return MLPClassifier if hasattr(cls, "predict_proba") else MLPRegressor

    @classmethod
    def from_sklearn(cls, model: BaseEstimator, **parameters: Any) -> Self:
        """Return a copy of a fitted scikit-learn model, which predicts as it does.

        `parameters`, such as `backend`, replace or add to the model's. Further training starts
        with a new optimiser. A parameter that only a later scikit-learn has must be at its default.
        """
        theirs = cls._theirs()
        if not isinstance(model, theirs):
            raise TypeError(f"model must be scikit-learn's {theirs.__name__}, not {type(model)}.")
        check_is_fitted(model, "coefs_")
        parameters = copy.deepcopy(_shared_parameters(model, theirs())) | parameters
        _refuse_unknown_settings(model, theirs().get_params(deep=False), parameters)
        ours = cls(**parameters)
        _copy_fitted(model, ours)
        ours.__dict__.update(sklearn_compat.label_attributes(model))
        return ours

    def to_sklearn(self) -> BaseEstimator:
        """Return scikit-learn's own model, with the same predictions. skl2onnx can export it.

        `standardize` is folded into the weights. A model that fills missing values becomes a
        `Pipeline`, with a `SimpleImputer` in front.
        """
        self._check_single("to_sklearn")
        if self.activation not in _THEIR_ACTIVATIONS:
            raise ValueError(
                f'scikit-learn has no activation "{self.activation}", only {_THEIR_ACTIVATIONS}.'
            )
        theirs = self._theirs()()
        shared = copy.deepcopy(all_to_host(_shared_parameters(self, theirs)))
        shared["learning_rate"] = self.learning_rate.replace("cosine", "constant")
        if "loss" in shared:
            shared["loss"] = "poisson" if self.out_activation_ == "exp" else "squared_error"
        _copy_fitted(self, theirs.set_params(**shared))
        encoder = self._make_encoder()
        is_one_vs_all = isinstance(encoder, ClassEncoder) and not encoder.is_multilabel
        if is_one_vs_all and self.n_outputs_ > 1 and self.out_activation_ != "softmax":
            raise ValueError(
                f"scikit-learn has only a softmax for {self.n_outputs_} classes, so it lacks the "
                f'probabilities of loss="{self.loss}".'
            )
        sklearn_compat.complete_mlp(theirs, encoder)
        scaling = attributes.to_preprocessor(self.__dict__)
        scaling.fold_into(theirs.coefs_, theirs.intercepts_, self.out_activation_)
        if not attributes.fills(self.__dict__):
            return theirs
        imputer = SimpleImputer().fit(self.fill_values_[None])
        if (names := vars(theirs).pop("feature_names_in_", None)) is not None:
            imputer.feature_names_in_ = names
        return make_pipeline(imputer, theirs)
