"""The library's threads neither keep the interpreter from exiting nor suffer from its exit."""

import subprocess
import sys
import threading

import pytest

from ann_accel.threads import ThreadPool

DEADLOCK_SECONDS = 120

ON_DAEMON_THREADS = """
import os, threading, time, numpy as np, ann_accel
from ann_accel.backends.cpu.thread_tuner import allowed_threads
from ann_accel.training.trainer import Trainer

X = np.random.default_rng(0).normal(size=(200, 4))
options = {"hidden_layer_sizes": [4], "n_ensemble": 2, "n_threads": 2, "max_iter": 10**9}
models = [
    ann_accel.MLPRegressor(n_iter_no_change=np.inf, jit=False, **options),
    ann_accel.MLPRegressor(n_iter_no_change=np.inf, jit=True, **options),
    ann_accel.TabularRegressor(jit=False, **options),
]
training, start_epoch = set(), Trainer.start_epoch

def noting(trainer):
    if trainer._config.max_iter == 10**9:
        training.add(trainer)
    start_epoch(trainer)

Trainer.start_epoch = noting
threading.excepthook = lambda _: os._exit(1)
for model in models:
    threading.Thread(target=model.fit, args=(X, X[:, 0]), daemon=True).start()
while len(training) < len(models) * allowed_threads(2):
    time.sleep(0.01)
print("the main thread ends")
"""

AFTER_THE_MAIN_THREAD = """
import threading, numpy as np, ann_accel

def fit():
    threading.main_thread().join()
    X = np.random.default_rng(0).normal(size=(200, 4))
    model = ann_accel.MLPRegressor(n_ensemble=2, n_threads=2, max_iter=1, jit=False)
    print(len(model.fit(X, X[:, 0]).estimators_), "members")

threading.Thread(target=fit).start()
"""

READING_FOR_EVER = """
import threading
from ann_accel.data.prefetch import prefetch

def stalled():
    yield 1
    is_reading.set()
    threading.Event().wait()

is_reading = threading.Event()
threading.Thread(target=list, args=(prefetch(stalled()),), daemon=True).start()
print(is_reading.wait())
"""


def output_of(script):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, timeout=DEADLOCK_SECONDS).strip()


def test_endless_ensembles_on_daemon_threads_let_the_interpreter_exit():
    assert output_of(ON_DAEMON_THREADS) == "the main thread ends"


def test_a_stalled_reader_on_a_daemon_thread_lets_the_interpreter_exit():
    assert output_of(READING_FOR_EVER) == "True"


def test_an_ensemble_trains_on_a_thread_that_outlives_the_main_one():
    assert output_of(AFTER_THE_MAIN_THREAD) == "2 members"


def test_a_pool_returns_results_and_errors_and_leaves_no_thread():
    with ThreadPool(2, "pooled") as pool:
        assert list(pool.map(abs, range(0, -5, -1))) == [0, 1, 2, 3, 4]
        with pytest.raises(SystemExit):
            pool.submit(sys.exit).result()
        assert [thread.name for thread in threading.enumerate()].count("pooled") == 2
    assert "pooled" not in [thread.name for thread in threading.enumerate()]


def test_a_pool_cancels_the_tasks_that_have_not_begun():
    has_begun, may_end = threading.Event(), threading.Event()
    with ThreadPool(1, "pooled") as pool:
        first, second = pool.submit(lambda: has_begun.set() or may_end.wait()), pool.submit(int)
        has_begun.wait()
        pool.shutdown(wait=False, cancel_futures=True)
        may_end.set()
    assert (first.result(), second.cancelled()) == (True, True)
