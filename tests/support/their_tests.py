"""Run scikit-learn's installed tests on our classes: python -m ann_accel [--backend cuda] <this>"""

import os
import sys

import pytest
from sklearn.neural_network import MLPClassifier

MODULES = ["sklearn.neural_network.tests.test_mlp", "sklearn.linear_model.tests.test_perceptron"]
# These read private attributes.
LEFT_OUT = ["test_fit", "test_gradient", "test_learning_rate_warmstart"]
LEFT_OUT += ["test_adaptive_learning_rate", "test_n_iter_no_change"]

assert MLPClassifier.__module__.startswith("ann_accel"), __doc__
options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "--disable-warnings", "--tb=short"]
sys.exit(pytest.main([*options, "-k", f"not ({' or '.join(LEFT_OUT)})", "--pyargs", *MODULES]))
