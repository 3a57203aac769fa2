import numpy as np
import pytest


@pytest.fixture
def X():
    """Small whole numbers, which every numeric dtype holds exactly."""
    return np.random.RandomState(0).randint(4, size=(60, 3)).astype(np.float64)


@pytest.fixture
def y(X):
    return X @ [1.0, 2.0, 3.0]


@pytest.fixture
def assert_same_model():
    """Checks that two models have one dtype and, to within its rounding, the same weights."""

    def check(model, reference):
        for name in ("coefs_", "intercepts_"):
            for ours, theirs in zip(getattr(model, name), getattr(reference, name), strict=True):
                tolerance = 50 * np.finfo(theirs.dtype).eps
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)

    return check
