"""The predictor, on parameters that no estimator holds."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import log_expit, logsumexp
from small_problem import NETWORK, X, context, first_parameters, outputs

from ann_accel.backends import select
from ann_accel.core.activations import identity, log_logistic
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.preprocessor import Preprocessor
from ann_accel.training.predictor import FittedNetwork, Predictor

MEMBERS = [FittedNetwork(NETWORK, first_parameters(seed)) for seed in range(3)]


@pytest.fixture
def backend(execution):
    return context(**execution).backend


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("count", [1, 3])
def test_it_gives_the_members_mean_output(backend, count, form):
    expected = np.mean([outputs(member.parameters) for member in MEMBERS[:count]], axis=0)
    actual = Predictor(MEMBERS[:count], backend).predict(identity, Examples(form(X)))
    assert_allclose(actual, expected, atol=1e-14, strict=True)


def test_logarithms_are_averaged_as_their_numbers_would_be_without_underflow(backend):
    biases = [{"1.bias": np.array([-1000.0])}] * 3
    members = [
        FittedNetwork(NETWORK, m.parameters | b) for m, b in zip(MEMBERS, biases, strict=True)
    ]
    logarithms = [log_expit(outputs(member.parameters)) for member in members]
    actual = Predictor(members, backend).predict(log_logistic, Examples(X), is_logarithm=True)
    assert_allclose(actual, logsumexp(logarithms, axis=0, b=1 / 3), rtol=1e-13)


def test_each_member_fills_and_scales_with_its_own_preprocessor(backend):
    incomplete, members, expected = np.where(np.eye(60, 3), np.nan, X), [], []
    for member, n in zip(MEMBERS, [1.0, 2.0, 3.0], strict=True):
        fill, mean, scale = np.arange(9.0).reshape(3, 3) + n
        own = Preprocessor(fill, mean, scale, np.array([n]), np.array([10 * n]))
        members.append(member._replace(preprocessor=own))
        inputs = (np.where(np.isnan(incomplete), fill, X) - mean) / scale
        expected.append(outputs(member.parameters, inputs) * 10 * n + n)
    actual = Predictor(members, backend).predict(identity, Examples(incomplete))
    assert_allclose(actual, np.mean(expected, axis=0), rtol=1e-11)


def test_hidden_activations(backend):
    weights, bias, *_ = MEMBERS[0].parameters.values()
    actual = Predictor(MEMBERS[:1], backend).hidden_activations(0, Examples(X), False)
    assert_allclose(actual, np.tanh(X @ weights + bias), atol=1e-14)


@pytest.mark.parametrize(
    ("of_weights", "of_inputs", "precision", "expected"),
    [
        ("float32", "float32", None, "float32"),
        ("float32", "float64", None, "float64"),
        ("float64", "float32", None, "float64"),
        ("float64", "float64", "float32", "float32"),
    ],
)
def test_it_computes_in_the_precision_or_the_wider_dtype(
    of_weights, of_inputs, precision, expected
):
    parameters = {name: array.astype(of_weights) for name, array in first_parameters().items()}
    predictor = Predictor([FittedNetwork(NETWORK, parameters)], select("cpu", precision=precision))
    assert predictor.predict(identity, Examples(X.astype(of_inputs))).dtype == expected


def test_a_result_can_stay_on_the_gpu(gpu):
    predictor = Predictor(MEMBERS, select("cuda"))
    result = predictor.predict(identity, Examples(X), keep_on_device=True)
    assert isinstance(result, gpu.ndarray)
    assert_allclose(result.get(), predictor.predict(identity, Examples(X)))
