"""The estimators have scikit-learn's parameters, defaults, methods and fitted attributes."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from ann_accel import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

EXTRAS = {"n_ensemble": 1, "scoring": None, "dropout": 0.0, "weight_decay": 0.0, "max_time": None}
EXTRAS |= {"missing": "error", "standardize": False}
EXTRAS |= {"backend": "cpu", "precision": None, "jit": "auto", "n_threads": None}
EXTRAS |= {"max_memory": None}
FIT_EXTRAS = {"X_val", "y_val", "sample_weight_val", "checkpoint", "checkpoint_seconds", "comm"}
OWN_EXTRAS = {
    MLPClassifier: {"loss": "log_loss", "class_weight": None},
    MLPRegressor: {"quantile": 0.5, "huber_delta": 1.0},
}


@pytest.fixture(params=[MLPClassifier, MLPRegressor])
def ours(request):
    return request.param


@pytest.fixture
def theirs(ours):
    return getattr(neural_network, ours.__name__)


def arguments(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def fitted_attributes(model):
    return {k: v for k, v in vars(model).items() if k.endswith("_") and not k.startswith("_")}


def test_constructor_is_scikit_learns_followed_by_keyword_only_extras(ours, theirs):
    shared = arguments(theirs)
    extras = EXTRAS | OWN_EXTRAS[ours]
    keyword = inspect.Parameter.KEYWORD_ONLY
    assert arguments(ours) == shared + [(name, keyword, value) for name, value in extras.items()]


def test_every_public_method_takes_the_same_arguments(ours, theirs):
    for name, method in inspect.getmembers(theirs(), inspect.isroutine):
        if not name.startswith("_"):
            own = [a for a in arguments(getattr(ours(), name)) if a[0] not in FIT_EXTRAS]
            assert own == arguments(method), name


def test_every_parameter_is_documented(ours):
    assert [name for name in ours().get_params() if f"{name} : " not in ours.__doc__] == []


@pytest.mark.parametrize(
    "options", [{}, {"solver": "sgd"}, {"solver": "lbfgs"}, {"early_stopping": True}], ids=str
)
def test_fitted_attributes_match(ours, theirs, toy, options):
    options = {"hidden_layer_sizes": (4,), "max_iter": 3, "random_state": 0} | options
    actual, expected = (
        fitted_attributes(cls(**options).fit(toy.X, toy.labels % 2)) for cls in (ours, theirs)
    )
    assert actual.keys() - {"validation_loss_curve_"} == expected.keys()
    for name, value in expected.items():
        if value is None or isinstance(value, str | int):
            assert actual[name] == value, name
        elif isinstance(value, list):
            assert isinstance(actual[name], list), name
            for mine, other in zip(actual[name], value, strict=True):
                assert_allclose(mine, other, rtol=1e-8, strict=True, err_msg=name)
        else:
            assert_allclose(actual[name], value, rtol=1e-8, strict=True, err_msg=name)


def test_fitted_weights_are_plain_host_arrays(regressor, toy):
    model = regressor().fit(toy.X, toy.y)
    for array in model.coefs_ + model.intercepts_:
        assert type(array) is np.ndarray
        assert array.flags.writeable


def test_a_refit_forgets_the_last_fit(classifier, toy):
    model = classifier(early_stopping=True).fit(toy.X, toy.labels)
    model.set_params(solver="lbfgs", early_stopping=False).fit(toy.X[:, :2], toy.labels == 0)
    new = classifier(solver="lbfgs").fit(toy.X[:, :2], toy.labels == 0)
    np.testing.assert_equal(fitted_attributes(model), fitted_attributes(new))


def test_counts_may_be_narrow_numpy_integers(regressor, toy):
    model = regressor(max_iter=np.uint8(255), n_iter_no_change=np.uint8(255), n_threads=np.int8(1))
    assert model.fit(toy.X, toy.y).n_iter_ == 255


def test_lbfgs_hides_partial_fit(ours):
    assert hasattr(ours(), "partial_fit")
    assert not hasattr(ours(solver="lbfgs"), "partial_fit")


def test_predicting_needs_a_fit(ours, toy):
    with pytest.raises(NotFittedError):
        ours().predict(toy.X)


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_running_out_of_iterations_warns_at_the_callers_line(ours, toy, solver):
    with pytest.warns(ConvergenceWarning, match="converge") as caught:
        ours(solver=solver, max_iter=2, random_state=0).fit(toy.X, toy.labels)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_partial_fit_never_warns_about_convergence(regressor, toy):
    regressor().partial_fit(toy.X, toy.y)


def test_partial_fit_needs_and_keeps_its_classes(classifier, toy):
    with pytest.raises(ValueError, match="classes must be passed"):
        classifier().partial_fit(toy.X, toy.labels)
    model = classifier().partial_fit(toy.X, toy.labels % 2, classes=[2, 0, 1])
    assert_array_equal(model.classes_, [0, 1, 2])
    with pytest.raises(ValueError, match="classes not in"):
        model.partial_fit(toy.X, toy.labels + 1)
    with pytest.raises(ValueError, match="differs"):
        model.partial_fit(toy.X, toy.labels, classes=[0, 1, 2, 3])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", "sign"),
        ("alpha", -1.0),
        ("alpha", np.nan),
        ("backend", "gpu"),
        ("batch_size", 0),
        ("jit", "always"),
        ("learning_rate_init", 0.0),
        ("loss", "hinge"),
        ("max_iter", 0),
        ("n_threads", 0),
        ("precision", "float16"),
        ("solver", "newton"),
        ("validation_fraction", 1.0),
    ],
)
def test_a_bad_parameter_is_named_at_fit(ours, toy, name, value):
    model = ours(**{name: value})
    with pytest.raises(ValueError, match=f"'{name}' parameter"):
        model.fit(toy.X, toy.labels)
