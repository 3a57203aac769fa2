"""`n_threads` limits the threads of each backend, and changes no compiled result."""

import joblib
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

from ann_accel import MLPClassifier
from ann_accel.backends.cpu.worker_pool import WorkerPool
from ann_accel.backends.eager import EagerRunner

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def wide(**options):
    return MLPClassifier((128,), max_iter=3, random_state=0, **options)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_n_threads_never_changes_a_compiled_result(digits, weights, solver):
    one, *others = (wide(jit=True, solver=solver, n_threads=n) for n in (1, 2, 3, None))
    one.fit(*digits)
    for model in others:
        assert_array_equal(weights(model.fit(*digits)), weights(one))
        assert model.loss_ == one.loss_
        assert_array_equal(model.predict_proba(digits[0]), one.predict_proba(digits[0]))


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("n_threads", [1, 2])
def test_n_threads_sizes_the_compiled_pool(digits, monkeypatch, n_threads):
    sizes, real_run = set(), WorkerPool.run

    def run(pool):
        sizes.add(pool.size)
        real_run(pool)

    monkeypatch.setattr(WorkerPool, "run", run)
    wide(jit=True, n_threads=n_threads).fit(*digits)
    assert max(sizes) == n_threads


def test_n_threads_limits_blas_during_an_eager_fit_only(digits, monkeypatch):
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    during, real_run = set(), EagerRunner.run

    def threads():
        return {library["num_threads"] for library in blas.info()}

    def run(runner, steps):
        during.update(threads())
        return real_run(runner, steps)

    monkeypatch.setattr(EagerRunner, "run", run)
    with blas.limit(limits=2):
        if threads() != {2}:
            pytest.skip("this BLAS has no thread count to set")
        wide(jit=False, n_threads=1).fit(*digits)
        assert (during, threads()) == ({1}, {2})
