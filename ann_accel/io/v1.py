"""Upgrades the model files, checkpoints and pickles of format version 1.

Version 1 had other names for the optimiser's, the sampler's and the history's fields, and kept
parameters and moments in flat lists. Its pickles name three classes that no longer exist.
"""

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

Content = dict[str, Any]

_OPTIMIZER_FIELDS = {
    "seed": "dropout_seed",
    "opening_loss": "first_loss",
    "cuts": "rate_cuts",
    "reference": "score_to_beat",
    "stale": "stale_epochs",
    "weights_seen": "weight_spread",
}
_SAMPLER_FIELDS = {"key": "split_key", "pickles_rows": "saves_rows"}
_HISTORY_FIELDS = {
    "best": "best_parameters",
    "has_moved": "has_updated",
    "was_cut": "was_cut_short",
    "is_over": "is_finished",
    "compiled": "is_compiled",
}
_FEATURE_FIELDS = {"gappy": "with_missing", "expansion": "encoding"}
_MOMENT_NAMES = {0: (), 1: ("velocity",), 2: ("mean", "square")}  # by their number


class Memory(SimpleNamespace):
    """Receives the pickled state of an optimiser."""


class Bookmark(SimpleNamespace):
    """Receives the pickled state of a sampler."""


class Continuation(NamedTuple):
    memory: Memory
    bookmark: Bookmark
    random_state: Any


# These are the modules in which a pickle looks for those classes.
for _name in ("order", "record"):
    sys.modules[f"ann_accel.training.{_name}"] = sys.modules[__name__]


def _renamed(fields: Content, names: dict[str, str]) -> Content:
    return {names.get(name, name): value for name, value in fields.items()}


def _optimizer(memory: Content, n_parameters: int) -> Content:
    flat, n = memory["moments"], max(n_parameters, 1)
    # They match no optimiser if the user has since edited the model to another depth.
    names = _MOMENT_NAMES.get(len(flat) // n, ()) if len(flat) % n == 0 else ()
    moments = {name: flat[i * n : (i + 1) * n] for i, name in enumerate(names)}
    return _renamed(memory, _OPTIMIZER_FIELDS) | {"moments": moments}


def _resume_state(memory: Content, bookmark: Content, attributes: Content) -> Content:
    n = sum(len(attributes.get(name, ())) for name in ("coefs_", "intercepts_", "recurrent_coefs_"))
    return {"optimizer": _optimizer(memory, n), "sampler": _renamed(bookmark, _SAMPLER_FIELDS)}


def upgrade_table_record(fields: Content) -> Content:
    """Rename the fields of a Tabular model's `Schema` or `Features`."""
    return _renamed(fields, _FEATURE_FIELDS)


def upgrade_model(old: Content) -> Content:
    new = {name: old[name] for name in ("estimator", "parameters", "attributes")}
    if features := old["attributes"].get("_features"):
        new["attributes"]["_features"] = upgrade_table_record(features)
    if "members" in old:
        new["members"] = list(map(upgrade_model, old["members"]))
    if "memory" in old:
        new["resume"] = _resume_state(old["memory"], old["bookmark"], old["attributes"])
        new["has_same_seed"] = old["same_draws"]
    return new


def upgrade_checkpoint(old: Content) -> Content:
    if "value" in old:  # An ensemble's holds only its seeds.
        return {"identity": old["identity"], "seeds": old["value"][0], "token": old["value"][1]}
    history = _renamed(old["record"], _HISTORY_FIELDS)
    parameters, memory = history.pop("parameters"), history.pop("memory")
    return {
        "identity": old["identity"],
        "parameters": parameters,
        "optimizer": _optimizer(memory, len(parameters)),
        "history": history,
        "samplers": [_renamed(bookmark, _SAMPLER_FIELDS) for bookmark in old["bookmarks"]],
    }


def upgrade_pickle(old: Content) -> Content:
    """Return the state that today's pickle of the same estimator would have."""
    new = dict(old)
    if continuation := new.pop("_continuation", None):
        memory, bookmark, random_state = continuation
        resume = _resume_state(vars(memory), vars(bookmark), new)
        new["_resume"] = resume | {"random_state": random_state}
    return new | {"_format": {"version": 1, "records": {}}}  # A table's records upgrade themselves.


UPGRADES = {"model": upgrade_model, "checkpoint": upgrade_checkpoint}
