"""Run an unmodified scikit-learn script on ann_accel's estimators."""

import argparse
import runpy
import sys
from pathlib import Path

import sklearn.linear_model
import sklearn.neural_network

import ann_accel
from ann_accel.backends import BackendUnavailableError, select


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ann_accel", description=__doc__)
    parser.add_argument(
        "--backend", default="cpu", help="for the MLP estimators: cpu, cuda, cuda:<number> or auto"
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"{options.script} is not a file.")
    try:
        select(options.backend)
    except (BackendUnavailableError, ValueError) as error:
        parser.error(str(error))

    for estimator in (ann_accel.MLPClassifier, ann_accel.MLPRegressor):
        (estimator.__init__.__kwdefaults__ or {})["backend"] = options.backend
        setattr(sklearn.neural_network, estimator.__name__, estimator)
    sklearn.linear_model.Perceptron = ann_accel.Perceptron  # A GPU would only slow it down.
    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
