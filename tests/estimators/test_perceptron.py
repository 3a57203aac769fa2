import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from ann_accel import Perceptron

X, DIGITS = (array[:120] for array in load_digits(return_X_y=True))
WEIGHT = np.arange(120) % 3 + 1
CUBE = np.array(list(itertools.product([0, 1], repeat=3)))
quiet = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

OPTIONS = [
    {},
    {"fit_intercept": False, "eta0": 0.5, "n_iter_no_change": 2},
    {"tol": None, "max_iter": 2},
    {"tol": 1e3},
    {"penalty": "l2", "alpha": 1e-3},
    {"penalty": "l2", "alpha": 0.9, "max_iter": 2},
    {"penalty": "l1", "alpha": 1e-2},
    {"penalty": "elasticnet", "alpha": 1e-2, "l1_ratio": 0.6},
    {"class_weight": {0: 4, 1: 0.5}},
    {"class_weight": "balanced", "max_iter": 3},
    {"early_stopping": True, "validation_fraction": 0.3},
]


def assert_same(ours, theirs):
    assert (ours.n_iter_, ours.t_, ours.coef_.dtype) == (
        theirs.n_iter_,
        theirs.t_,
        theirs.coef_.dtype,
    )
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-9, atol=1e-9)
    assert_allclose(ours.intercept_, theirs.intercept_, rtol=1e-9, atol=1e-9)


@quiet
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("classes", [2, 10])
def test_the_weights_are_scikit_learns(execution, classes, form, options):
    data = {"X": form(X), "y": DIGITS % classes, "sample_weight": WEIGHT}
    ours = Perceptron(shuffle=False, **options, **execution).fit(**data)
    theirs = linear_model.Perceptron(shuffle=False, **options).fit(**data)
    assert_same(ours, theirs)
    assert_allclose(ours.decision_function(form(X)), theirs.decision_function(X), atol=1e-6)


@quiet
def test_float32_stays_float32_and_integers_give_equal_weights(execution):
    for dtype in (np.float32, np.uint8):
        data = (np.asfortranarray(X, dtype), np.array(list("abc"))[DIGITS % 3])
        ours = Perceptron(shuffle=False, **execution).fit(*data)
        theirs = linear_model.Perceptron(shuffle=False).fit(*data)
        assert_array_equal(ours.coef_, theirs.coef_, strict=True)
        assert_array_equal(ours.predict(X), theirs.predict(X))


@quiet
@pytest.mark.parametrize("classes", [2, 3])
def test_given_and_warm_weights(execution, classes):
    units = 1 if classes == 2 else 3
    coef, bias = np.arange(units * 64.0).reshape(units, 64) % 5, np.full(units, -9.0)
    models = []
    for kind, extras in ((Perceptron, execution), (linear_model.Perceptron, {})):
        model = kind(shuffle=False, max_iter=1, warm_start=True, **extras)
        given = (coef, bias) if kind is Perceptron else (coef.copy(), bias.copy())
        models.append(model.fit(X, DIGITS % classes, *given).fit(X[::-1], DIGITS[::-1] % classes))
    assert_same(*models)
    assert (coef.max(), bias.max()) == (4, -9)


@pytest.mark.parametrize("penalty", [None, "elasticnet"])
def test_partial_fit_on_a_few_wide_sparse_rows(execution, penalty):
    wide = scipy.sparse.csr_array(np.c_[X, np.zeros((120, 500))])
    options = {"shuffle": False, "penalty": penalty, "alpha": 0.01}
    models = Perceptron(**options, **execution), linear_model.Perceptron(**options)
    for model, first in itertools.product(models, range(0, 120, 6)):
        model.partial_fit(wide[first : first + 6], DIGITS[first : first + 6], range(10))
    assert_same(*models)


@quiet
def test_partial_fits_equal_one_fit(execution):
    model = Perceptron(**execution)
    for _ in range(3):
        model = pickle.loads(pickle.dumps(model.partial_fit(X, DIGITS, range(10))))
    assert_array_equal(model.coef_, Perceptron(max_iter=3, **execution).fit(X, DIGITS).coef_)


@quiet
def test_the_seed_decides_the_order():
    a, b, c = (Perceptron(random_state=seed).fit(X, DIGITS).coef_ for seed in (0, 0, 1))
    assert (a == b).all()
    assert (a != c).any()


@quiet
def test_long_unsorted_and_duplicate_indices_and_a_change_of_dtype(execution):
    clean = scipy.sparse.csr_array(X)
    parts = (clean.data.repeat(2) / 2, clean.indices.repeat(2).astype(np.int64))
    messy = scipy.sparse.csr_array((*parts, clean.indptr.astype(np.int64) * 2), clean.shape)
    ours, reference = Perceptron(**execution), Perceptron(**execution)
    for matrix in (messy, messy.astype(np.float32)):
        ours.partial_fit(matrix, DIGITS, range(10))
        reference.partial_fit(clean, DIGITS, range(10))
    assert_array_equal(ours.coef_, reference.coef_, strict=True)
    assert messy.nnz == 2 * clean.nnz


def test_it_learns_at_least_two_of_three(execution):
    model = Perceptron(**execution).fit(CUBE, CUBE.sum(axis=1) >= 2)
    assert (model.score(CUBE, CUBE.sum(axis=1) >= 2), model.separated_) == (1.0, True)
    assert model.mistakes_[0, 0] > model.mistakes_[-1, 0] == 0


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"tol": None, "max_iter": 9}], ids=str)
def test_it_reports_that_it_cannot_separate_xor(execution, options):
    with pytest.warns(ConvergenceWarning, match="did not separate"):
        model = Perceptron(**options, **execution).fit(CUBE[:4, 1:], [0, 1, 1, 0])
    assert not model.separated_


def test_verbose_and_running_out_of_epochs(capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        Perceptron(verbose=1, max_iter=2).fit(X, DIGITS)
    assert capsys.readouterr().out.count("mistakes") == 2


@quiet
def test_sparse_weights_predict_and_train_on():
    model = Perceptron().fit(X, DIGITS)
    expected = model.predict(X)
    assert scipy.sparse.issparse(model.sparsify().coef_)
    assert_array_equal(model.predict(X), expected)
    assert isinstance(model.densify().coef_, np.ndarray)
    assert model.sparsify().partial_fit(X, DIGITS).score(X, DIGITS) > 0.9


@quiet
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(X * 1e300, DIGITS + 1), "overflow"),
        (lambda m: m.fit(X, DIGITS, np.ones((10, 3))), "coef_init"),
        (lambda m: m.fit(X, DIGITS, None, np.full(10, np.nan)), "intercept_init"),
        (lambda m: m.fit((X * 2e37).astype("f"), DIGITS), "overflow"),
        (lambda m: m.fit(X, DIGITS * 0), "1 class"),
        (lambda m: m.fit(X, np.eye(10)[DIGITS]), "1d"),
        (lambda m: m.fit(pd.DataFrame({"age": [1, None]}), [0, 1]), "column 'age', row 1"),
        (lambda m: m.partial_fit(X, DIGITS + 1), "classes"),
        (lambda m: m.partial_fit(X[:, 1:], DIGITS), "features"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(execution, call, message):
    model = Perceptron(max_iter=1, **execution).fit(X, DIGITS)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert pickle.dumps(model) == before


ORDER_MATTERS = "Repeating a row is not the same as weighting it, when each row is an update."
EXPECTED = {
    f"check_sample_weight_equivalence_on_{kind}_data": ORDER_MATTERS for kind in ("dense", "sparse")
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([Perceptron()], expected_failed_checks=lambda _: EXPECTED)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@quiet
@pytest.mark.parametrize("penalty", [None, "l2"])
def test_mostly_empty_columns_are_left_out_of_the_work(execution, penalty):
    wide = scipy.sparse.csr_array(np.c_[np.zeros((120, 5000)), X])
    models = Perceptron(shuffle=False, **execution), linear_model.Perceptron(shuffle=False)
    assert_same(*(model.set_params(penalty=penalty).fit(wide, DIGITS) for model in models))
    assert_allclose(*(model.sparsify().decision_function(wide) for model in models), atol=1e-6)


def test_only_real_mistakes_are_reported():
    assert (
        Perceptron().fit([[1], [-1], [2], [-2]], [1, 0, 0, 1], None, None, [1, 1, 0, 0]).separated_
    )
    y = CUBE.sum(axis=1) >= 2
    assert all(Perceptron(random_state=seed).fit(CUBE, y).separated_ for seed in (29, 94))


def test_a_first_partial_fit_ignores_what_is_left_of_an_earlier_model():
    X, y = np.eye(3), [0, 1, 1]
    model = Perceptron().partial_fit(X, [5, 6, 7], classes=[5, 6, 7])
    del model.coef_
    expected = Perceptron(shuffle=False).partial_fit(X, y, classes=[0, 1])
    model.set_params(shuffle=False).partial_fit(X, y, classes=[0, 1])
    assert_array_equal(model.decision_function(X), expected.decision_function(X))
