"""scikit-learn's neural networks, far faster, on a CPU or a CUDA GPU."""

from ann_accel.backends import BackendUnavailableError, available_backends
from ann_accel.estimators.classifier import MLPClassifier
from ann_accel.estimators.regressor import MLPRegressor
from ann_accel.gradient_check import GradientCheck, check_gradients
from ann_accel.network import Network

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "GradientCheck",
    "MLPClassifier",
    "MLPRegressor",
    "Network",
    "available_backends",
    "check_gradients",
]
