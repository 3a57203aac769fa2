"""Fitted estimators, to and from files and pickles. Both hold plain values, with a version."""

import re
import warnings
from typing import Any, TypeVar

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ann_accel import backends
from ann_accel.data.resident import all_to_host
from ann_accel.estimators.attributes import PARAMETERS, PREPROCESSOR, Attributes
from ann_accel.io import storage, v1
from ann_accel.tabular.features import Features
from ann_accel.tabular.schema import Schema
from ann_accel.training.state import ResumeState

KIND = "model"
ESTIMATORS: dict[str, type[BaseEstimator]] = {}
Model = TypeVar("Model", bound=BaseEstimator)

_PUBLIC = re.compile(r"[a-z]\w*_")
_PRIVATE = ("_multilabel", "_sparse_labels", "_target_notations", *PREPROCESSOR)
WEIGHTS = frozenset({*PARAMETERS.values(), "coef_", "intercept_"})
_RECORDS: dict[str, type] = {"_schema": Schema, "_features": Features}


def saveable(cls: type[Model]) -> type[Model]:
    ESTIMATORS[cls.__name__] = cls
    return cls


def is_fitted_attribute(name: str) -> bool:
    return bool(_PUBLIC.fullmatch(name)) or name in _PRIVATE or name in _RECORDS


def save(model: BaseEstimator, path: storage.PathLike) -> None:
    check_is_fitted(model)
    name = type(model).__name__
    if ESTIMATORS.get(name) is not type(model):
        raise TypeError(f"{name} is a subclass, and a file holds no code. Use pickle for it.")
    if callable(getattr(model, "scoring", None)):
        text = "scoring is a function, so it is not saved. Set it again to train on."
        warnings.warn(text, stacklevel=3)
    storage.write(path, KIND, _content(model))


def _plain(parameter: Any) -> Any:
    if callable(parameter):
        return None
    is_pandas = hasattr(parameter, "to_list")
    return parameter.to_list() if is_pandas else all_to_host(parameter)


def _content(model: BaseEstimator) -> Attributes:
    parameters = {name: _plain(value) for name, value in model.get_params(False).items()}
    attributes = {name: value for name, value in vars(model).items() if is_fitted_attribute(name)}
    for name in attributes.keys() & WEIGHTS:  # Users may have put GPU arrays there.
        attributes[name] = all_to_host(attributes[name])
    content: Attributes = {"estimator": type(model).__name__, "parameters": parameters}
    if "estimators_" in attributes:
        content["members"] = [_content(member) for member in attributes.pop("estimators_")]
    if resume := model._resume:
        content["resume"] = resume.for_saving()
        content["has_same_seed"] = bool(resume.random_state == model.random_state)
    return content | {"attributes": attributes | _plain_records(attributes)}


def _plain_records(attributes: Attributes) -> Attributes:
    own = [name for name, kind in _RECORDS.items() if isinstance(attributes.get(name), kind)]
    return {name: attributes[name].__getstate__() for name in own}


def _records(plain: Attributes) -> Attributes:
    return {name: _RECORDS[name](**plain[name]) for name in plain.keys() & _RECORDS}


def to_pickle(attributes: Attributes) -> Attributes:
    """Return an estimator's attributes without any class of ours but the public ones."""
    resume, records = attributes.get("_resume"), _plain_records(attributes)
    state = {name: value for name, value in attributes.items() if name not in records}
    state["_resume"] = resume and resume.for_saving() | {"random_state": resume.random_state}
    return state | {"_format": {"version": storage.VERSION, "records": records}}


def from_pickle(state: Attributes) -> Attributes:
    state = dict(state) if "_format" in state else v1.upgrade_pickle(state)
    storage.check_version((extras := state.pop("_format"))["version"], "This pickle")
    if resume := state.pop("_resume", None):
        state["_resume"] = ResumeState.from_saved(resume, resume["random_state"])
    return state | _records(extras["records"])


def load(path: storage.PathLike, **parameters: Any) -> BaseEstimator:
    """Return the estimator that `save` wrote to a file. No code in the file can run.

    Parameters
    ----------
    path : str or path-like
    **parameters
        Settings that replace the saved ones, such as `backend`. A model that was saved with a GPU
        as its backend moves to the CPU, with a warning, where that GPU cannot be used.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model of ann_accel's, or has a newer format.
    """
    content = storage.read(path, KIND)
    try:
        model = _rebuilt(content)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path!s} is damaged, or from a newer ann_accel: {error!r}") from error
    model.set_params(**parameters)
    if "backend" not in parameters and model.backend.startswith("cuda"):
        try:
            backends.select(model.backend)
        except backends.BackendUnavailableError:
            text = f'backend="{model.backend}" cannot run here, so the model now uses the CPU.'
            warnings.warn(text, stacklevel=2)
            model.backend = "cpu"
    for member in getattr(model, "estimators_", ()):
        member.backend = model.backend
    return model


def _rebuilt(content: Attributes) -> BaseEstimator:
    model = ESTIMATORS[content["estimator"]](**content["parameters"])
    if not all(map(is_fitted_attribute, content["attributes"])):
        raise KeyError(list(content["attributes"]))
    vars(model).update(content["attributes"] | _records(content["attributes"]))
    if "members" in content:
        model.estimators_ = [_rebuilt(member) for member in content["members"]]
    check_is_fitted(model)
    if "resume" in content:
        random_state = model.random_state if content["has_same_seed"] else "another"
        model._resume = ResumeState.from_saved(content["resume"], random_state)
    return model
