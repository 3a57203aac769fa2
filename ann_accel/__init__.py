"""scikit-learn's neural networks, far faster, on a CPU or a CUDA GPU."""

from ann_accel.backends import BackendUnavailableError, available_backends
from ann_accel.estimators.classifier import MLPClassifier
from ann_accel.estimators.perceptron import Perceptron
from ann_accel.estimators.progress import EpochCallback
from ann_accel.estimators.recurrent import RNNClassifier, RNNRegressor
from ann_accel.estimators.regressor import MLPRegressor
from ann_accel.estimators.saving import load
from ann_accel.estimators.tabular import TabularClassifier, TabularRegressor
from ann_accel.gradient_check import GradientCheck, check_gradients
from ann_accel.network import Network
from ann_accel.plots import LossCurveDisplay

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "EpochCallback",
    "GradientCheck",
    "LossCurveDisplay",
    "MLPClassifier",
    "MLPRegressor",
    "Network",
    "Perceptron",
    "RNNClassifier",
    "RNNRegressor",
    "TabularClassifier",
    "TabularRegressor",
    "available_backends",
    "check_gradients",
    "load",
]
