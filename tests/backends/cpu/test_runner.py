import threading

import numpy as np
import pytest
from llvmlite import binding as llvm

from ann_accel import MLPClassifier
from ann_accel.backends.compiled import Signature
from ann_accel.backends.cpu import program, runner, shuffle, thread_tuner
from ann_accel.backends.cpu.emit import Module
from ann_accel.backends.cpu.target import Target
from ann_accel.backends.interface import Job, Steps
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import LOSSES
from ann_accel.core.objective import Objective
from ann_accel.core.sequential import multilayer
from ann_accel.core.steps import Accumulate

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(600, 40))
y = X[:, :3].argmax(axis=1)
SHAPES = ((40, 70), (70,), (70, 3), (3,)) * 2
FUNCTION = Accumulate(Objective(multilayer((40, 70, 3), ACTIVATIONS["tanh"]), LOSSES["log_loss"]))
JOB = Job(FUNCTION, [np.zeros(shape) for shape in SHAPES], [X, y[:, None]], 2, 200)
VARIANT = program.Variant(Signature.of(JOB), runner.host())
STEPS = Steps(None, np.array([0]), np.array([200]), np.ones((1, 2)))


@pytest.mark.parametrize(
    "wrong",
    [
        {"order": np.full(200, 600)},
        {"order": np.full(200, -1)},
        {"order": np.arange(199)},
        {"starts": np.array([401])},
        {"starts": np.array([-1])},
        {"counts": np.array([201])},
        {"scalars": np.ones((1, 1))},
    ],
)
def test_bad_steps_never_reach_native_code(wrong):
    with runner.load(None, JOB) as running, pytest.raises(IndexError):
        running.run(STEPS._replace(**wrong))


def test_helpers_end_with_the_job(monkeypatch):
    monkeypatch.setattr(runner, "most_threads", lambda *_: 3)
    before = threading.active_count()
    with runner.load(None, JOB) as running:
        running.run(STEPS)
        assert threading.active_count() == before + 2
    assert threading.active_count() == before


def test_new_settings_and_row_counts_reuse_the_code():
    MLPClassifier(70, max_iter=1, jit=True).fit(X, y)
    compiled = program._programs.cache_info().misses
    MLPClassifier(70, max_iter=2, jit=True, alpha=1, learning_rate_init=0.1).fit(X[:333], y[:333])
    assert program._programs.cache_info().misses == compiled


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_row_counts_give_no_more_variants_than_there_are_cores(monkeypatch, precision):
    monkeypatch.setattr(thread_tuner, "_cores", lambda physical: 4)
    monkeypatch.setattr(Target, "has_bfloat16", True)
    job = JOB._replace(state=[array.astype("f") for array in JOB.state])
    variants = {runner._variant(job._replace(max_rows=n), precision) for n in range(1, 3000)}
    assert 1 < len(variants) <= 4


@pytest.mark.parametrize(
    ("n_threads", "limit", "expected"), [(None, "", 4), (None, "2", 2), (3, "1", 3), (99, "", 8)]
)
def test_thread_limits(monkeypatch, n_threads, limit, expected):
    monkeypatch.setattr(thread_tuner, "_cores", lambda physical: 4 if physical else 8)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    layout = program.lay_out(VARIANT)
    assert thread_tuner.most_threads(layout, 10_000, n_threads) == expected
    assert thread_tuner.most_threads(layout, 1, n_threads) == 1


@pytest.mark.parametrize("best", [1, 2, 8])
def test_the_tuner_settles_on_the_fastest_count_and_follows_a_change(best):
    tuner = thread_tuner.ThreadTuner(8)
    for fastest in (best, 4):
        used = []
        for _ in range(5000):
            used.append(tuner.threads)
            tuner.report(0.003 * (1 + abs(np.log2(tuner.threads / fastest))), 1000, 100)
        assert used[-1000:].count(fastest) > 950


@pytest.mark.parametrize("shards", [0, 2])
@pytest.mark.parametrize("dtype", [np.dtype("f"), np.dtype("d")])
def test_the_code_compiles_for_aarch64(dtype, shards):
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    target = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    variant = program.Variant(VARIANT.signature._replace(dtype=dtype), target, shards)
    program.emit_program(program.Program(variant), module := Module(target))
    for emit_more in (*module.routines.values(), shuffle._emit_shuffle):
        emit_more(module)
    listing = target.machine().emit_assembly(llvm.parse_assembly(str(module)))
    assert all(word in listing for word in ("fmla", "FPCR", "isb", "clz"))
    assert all(target.compile(part).startswith(b"\x7fELF") for part in module.parts())


def test_a_short_job_starts_no_thread(monkeypatch):
    monkeypatch.setattr(runner, "most_threads", lambda *_: 3)
    monkeypatch.setattr(runner, "PARALLEL_WORK", 10**9)
    before = threading.active_count()
    with runner.load(None, JOB) as running:
        running.run(STEPS)
        assert threading.active_count() == before


def test_jobs_that_overlap_never_share_the_spare_memory():
    ones = JOB._replace(state=[np.ones(shape) for shape in SHAPES])
    with runner.load(None, JOB):
        pass
    with runner.load(None, JOB) as first, runner.load(None, ones) as second:
        np.testing.assert_equal(first.read(slice(None)), JOB.state)
        np.testing.assert_equal(second.read(slice(None)), ones.state)
