"""A child that is forked while other threads are in the library can use the library."""

import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager

import numpy as np
import pytest
from llvmlite.binding import ffi
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from ann_accel import EpochCallback, MLPRegressor, forking
from ann_accel.backends import blas
from ann_accel.backends.cpu import runner, target, thread_tuner
from ann_accel.training import callbacks

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),  # Python and polars warn of forking with threads.
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

DEADLOCK_SECONDS = 60
X = np.random.default_rng(0).normal(size=(400, 64))


def fork():
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(DEADLOCK_SECONDS)
    return pid


def holds_in_a_child(condition):
    if pid := fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(not condition())
    except BaseException:
        traceback.print_exc()
        os._exit(2)


@contextmanager
def on_another_thread(context, seconds=None):
    """Keep a thread inside a context, until this block ends or for at most so long."""
    entered, may_leave = threading.Event(), threading.Event()

    def stay():
        with context:
            entered.set()
            may_leave.wait(seconds)

    (thread := threading.Thread(target=stay)).start()
    entered.wait()
    try:
        yield
    finally:
        may_leave.set()
        thread.join()


LOCKS = {
    "BLAS": blas._lock,
    "compiler": target.LOCK,
    "llvmlite": ffi.lib._lock,
    "NumPy's generator": np.random.get_bit_generator().lock,
    "progress bars": callbacks._tqdm().get_lock(),
    "imports": forking.IMPORT_LOCK,
}


@pytest.mark.parametrize("name", LOCKS)
def test_no_lock_stays_with_a_thread_that_the_child_lacks(name):
    def fits():
        with LOCKS[name]:
            models = [
                MLPRegressor(hidden_layer_sizes=7, max_iter=1, n_threads=1, jit=jit)
                for jit in (False, True)
            ]
        return all(model.fit(X, X[:, 0]).n_iter_ == 1 for model in models)

    with on_another_thread(LOCKS[name], seconds=0.1):
        assert holds_in_a_child(fits)


@pytest.mark.parametrize("step", [1, -1])
def test_a_fork_lets_a_thread_take_two_locks_in_either_order(step):
    outer, inner = [blas._lock, target.LOCK][::step]

    @contextmanager
    def nesting():
        with outer:
            yield
            time.sleep(0.05)
            taken.append(inner.acquire(timeout=DEADLOCK_SECONDS))
            inner.release()

    taken = []
    with on_another_thread(nesting(), seconds=0):
        assert holds_in_a_child(lambda: taken == [True])


def blas_sizes():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_a_child_keeps_only_the_blas_limits_of_the_thread_that_forked():
    with threadpool_limits(3, "blas"), on_another_thread(blas.limited(1)):
        assert holds_in_a_child(lambda: blas_sizes() == {3})
        with blas.limited(2):
            assert holds_in_a_child(lambda: blas_sizes() == {2})
        assert blas_sizes() == {1}


def test_a_cached_property_shares_no_lock_between_instances():
    class Holder:
        @forking.cached_property
        def value(self):
            return self.compute()

    def first_computation():
        (thread := threading.Thread(target=lambda: second.value, daemon=True)).start()
        thread.join(DEADLOCK_SECONDS)
        return vars(second).get("value")

    first, second = Holder(), Holder()
    first.compute, second.compute = first_computation, lambda: 5
    assert (first.value, vars(first)["value"]) == (5, 5)


def test_a_child_finishes_a_compiled_fit_whose_helpers_stayed_behind(monkeypatch):
    monkeypatch.setattr(runner, "PARALLEL_WORK", 0)
    monkeypatch.setattr(runner, "most_threads", lambda *_: 2)
    monkeypatch.setattr(thread_tuner.ThreadTuner, "report", lambda *_: None)
    model = MLPRegressor(hidden_layer_sizes=128, max_iter=3, jit=True, random_state=0)
    expected, pids = model.fit(X, X[:, 0]).coefs_[0], []
    callback = EpochCallback(lambda now: pids.append(fork()) if now.n_iter_ == 1 else None)
    status = 1
    try:
        assert_array_equal(model.set_callbacks(callback).fit(X, X[:, 0]).coefs_[0], expected)
        status = 0
    finally:
        if pids == [0]:
            os._exit(status)
    assert os.waitpid(pids[0], 0)[1] == 0
