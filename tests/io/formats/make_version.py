"""Writes the model files, the checkpoint and the pickles of the current format version.

    python tests/io/formats/make_version.py

Run it once after raising `storage.VERSION`. The files of a released version never change.
"""

import pickle
import runpy
import warnings
from pathlib import Path

import numpy as np

from ann_accel import MLPRegressor, TabularRegressor
from ann_accel.io.storage import VERSION

FOLDER = Path(__file__).parent
TESTS = FOLDER.parents[1]


def path(name):
    return FOLDER / f"{VERSION}-{name}"


def write_models():
    saving = runpy.run_path(str(TESTS / "estimators/test_saving.py"))
    for name, case in saving["CASES"].items():
        model, X, y = case()
        model.fit(X, y).save(path(f"{name}.safetensors"))
    model = TabularRegressor(hidden_layer_sizes=2, max_iter=4, n_ensemble=2, random_state=0)
    model.fit(saving["TABLE"], saving["Y"]).save(path("table.safetensors"))
    np.savetxt(path("table.txt"), model.predict(saving["TABLE"]), "%.6f")


def write_checkpoint():
    tests = runpy.run_path(str(TESTS / "training/test_checkpoint.py"))
    (file := path("checkpoint.safetensors")).unlink(missing_ok=True)
    tests["crashed"](MLPRegressor(**tests["TINY"]), 3, *tests["WHOLE_NUMBERS"], checkpoint=file)


def write_pickles():
    tests = runpy.run_path(str(TESTS / "io/test_pickles.py"))
    for name in tests["KEPT"]:
        path(f"{name}.pickle").write_bytes(pickle.dumps(tests["fitted"](name)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_models()
    write_checkpoint()
    write_pickles()
