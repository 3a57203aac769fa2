"""One-row-at-a-time code against eager NumPy."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from random_jobs import pick, random_features

from ann_accel.backends import per_sample, select
from ann_accel.core.perceptron import Learn, Rates, Units


def trained(backend, job, wide, narrow, rows, scalars):
    library = backend.library
    with backend.per_sample_loader(backend.may_compile)(job) as runner:
        runner.write(library.upload(wide), library.upload(narrow))
        runner.run(rows, scalars)
        return library.fetch(runner.read())


def random_case(seed, sparse=True):
    random = np.random.default_rng(seed)
    units, columns = pick(random, [1, 2, 3, 9, 35]), pick(random, [1, 7, 8, 21])
    X = random_features(random, 20, columns, np.float64, sparse)
    X = scipy.sparse.csr_array(X.astype("f") * (X > 0)) if sparse and seed % 3 == 0 else X
    data = [X, random.integers(units, size=(20, 1)), random.random((20, 1))][: 2 + seed % 2]
    narrow = random.random((len(Units._fields), units, 1))
    Units(*narrow).label[:, 0] = range(units)
    wide = random.normal(size=(pick(random, [1, 2]), units, columns)) * 0.1
    job = per_sample.PerSampleJob(Learn(pick(random, [False, True])), data)
    return (
        job,
        wide,
        narrow,
        random.integers(20, size=30),
        random.random((30, len(Rates._fields))) + 0.5,
    )


@pytest.mark.parametrize("seed", range(16))
def test_every_execution_agrees(execution, seed):
    backend = select(execution.get("backend", "cpu"), execution["jit"])
    actual, expected = (trained(b, *random_case(seed)) for b in (backend, select("cpu", False)))
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, atol=1e-10)


def test_the_rule_runs_on_every_array_library(library):
    case = random_case(1, sparse=False)
    actual = trained(select("cpu", False)._replace(library=library), *case)
    assert_allclose(actual[0], trained(select("cpu", False), *case)[0])


@pytest.mark.parametrize("row", [-1, 20])
def test_a_bad_row_never_reaches_native_code(row):
    job, wide, narrow, _, scalars = random_case(0)
    with pytest.raises(IndexError):
        trained(select("cpu", True), job, wide, narrow, np.array([row]), scalars[:1])
