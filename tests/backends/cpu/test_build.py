"""Code from the disk cache is the code that would have been compiled, and gives the same bits."""

import gc
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from random_jobs import random_case, random_sparse_case, results

import ann_accel
from ann_accel.backends import _import_cpu_compiler, compiled
from ann_accel.backends.cpu import build, program, runner
from ann_accel.backends.cpu.target import Target
from ann_accel.backends.interface import Job, Steps

X = np.random.default_rng(0).normal(size=(5, 3))
STEPS = Steps(None, np.array([0]), np.array([5]), np.empty((1, 0)))

# Uses every kind of native code: step programs, the worker pool, the shuffle and the perceptron.
SCRIPT = """
import hashlib, pickle
import numpy as np
from ann_accel import MLPClassifier, Perceptron
from ann_accel.backends.cpu.emit import Function

emitted = []
Function.__enter__ = lambda function: emitted.append(function) or function
X = np.random.default_rng(0).normal(size=(20_000, 40))
y = X[:, :3].argmax(axis=1)
model = MLPClassifier(max_iter=1, jit=True, random_state=0).fit(X, y)
perceptron = Perceptron(max_iter=1, jit=True, random_state=0).fit(X, y)
arrays = [*model.coefs_, model.predict_proba(X), perceptron.coef_]
print(len(emitted), hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
"""


def forget():
    """Drop the code that is held in memory, as a new process would."""
    for cached in (compiled.plan_for, program.lay_out, program._programs):
        cached.cache_clear()
    build._routines.clear()


@pytest.fixture
def compiles(cache_folder, monkeypatch):
    """Starts with no code in memory or on disk, and records each text that LLVM compiles."""
    texts, compile_text = [], Target.compile
    monkeypatch.setattr(Target, "compile", lambda t, ir: texts.append(ir) or compile_text(t, ir))
    forget()
    return texts


def output_of(function, data=X):
    job = Job(lambda xp, state, data, _: (state, function(xp, data[0])), [X[0]], [data], 0, 5)
    return results(runner.load(None, job), STEPS)[0]


def double(xp, x):
    return 2.0 * x


def start_script(folder):
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder)


def finish(process):
    emitted, digest = process.communicate()[0].split()
    assert process.returncode == 0
    return int(emitted), digest


def test_processes_share_all_native_code_until_the_source_is_edited(cache_folder, tmp_path):
    package = shutil.copytree(Path(ann_accel.__file__).parent, tmp_path / "ann_accel")
    together = [start_script(tmp_path), start_script(tmp_path)]
    (first, digest), (second, same_digest) = map(finish, together)
    assert first + second > 0
    assert same_digest == digest
    assert finish(start_script(tmp_path)) == (0, digest)

    with (package / "backends/cpu/elementary.py").open("a") as file:
        file.write('OPERATIONS["subtract"] = operator.add\n')
    assert finish(start_script(tmp_path))[1] != digest


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", [random_case, random_sparse_case, "recurrent"])
def test_a_hit_compiles_nothing_and_gives_the_same_bits(compiles, poisoned, case, seed):
    job, steps = random_case(seed, recurrent=True) if case == "recurrent" else case(seed)
    expected = results(runner.load(None, job), steps)
    assert compiles
    forget(), compiles.clear()
    assert_equal(results(runner.load(None, job), steps), expected)
    assert not compiles


def test_functions_are_told_apart_by_what_they_compute_and_not_by_name(compiles):
    for factor in (2.0, np.nextafter(2.0, 3), -2.0):
        actual = output_of(lambda xp, x, factor=factor: factor * x)
        assert actual.tobytes() == (factor * X).tobytes()
    assert_allclose(output_of(lambda xp, x: xp.exp(x) - x), np.exp(X) - X)
    assert_allclose(output_of(lambda xp, x: x - xp.exp(x)), X - np.exp(X))
    assert_allclose(output_of(lambda xp, x: x - xp.tanh(x)), X - np.tanh(X))
    compiles.clear()
    assert_equal(output_of(double), 2 * X)
    assert not compiles


def test_the_format_of_the_data_is_part_of_the_key(compiles):
    for data in (X, X.astype("f"), X.astype("i4"), np.asfortranarray(X), X[:, :2]):
        assert_equal(output_of(double, data), 2 * data)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (build, "LLVM_VERSION", "another"),
        (build, "_source_digest", lambda: "another"),
        (runner, "host", lambda host=runner.host: host()._replace(cpu="generic")),
        (runner, "host", lambda host=runner.host: host()._replace(features="")),
    ],
)
def test_code_of_another_version_or_processor_is_not_used(compiles, owner, name, value):
    output_of(double)
    count = len(compiles)
    forget()
    with mock.patch.object(owner, name, value):
        assert_equal(output_of(double), 2 * X)
    assert len(compiles) == 2 * count


def test_the_packages_version_is_in_the_source_that_is_hashed():
    assert any(f'"{ann_accel.__version__}"'.encode() in p.read_bytes() for p in build._SOURCES)


def test_source_that_changed_after_the_import_turns_the_cache_off(
    compiles, cache_folder, monkeypatch, tmp_path
):
    build._source_digest()
    (edited := tmp_path / "edited.py").touch()
    for source in (edited, tmp_path / "deleted.py"):
        monkeypatch.setattr(build, "_SOURCES", (source,))
        forget()
        assert_equal(output_of(double), 2 * X)
        assert not cache_folder.exists()


def test_damaged_entries_are_compiled_again(compiles, cache_folder):
    output_of(double)
    count = len(compiles)
    for path in cache_folder.iterdir():
        os.truncate(path, path.stat().st_size // 2)
    for _ in range(2):
        forget()
        assert_equal(output_of(double), 2 * X)
        assert len(compiles) == 2 * count


def test_a_new_program_takes_shared_routines_from_the_disk(compiles):
    def routines_compiled(function):
        forget(), compiles.clear()
        output_of(function)
        return any("define void @pool.barrier" in text for text in compiles)

    assert routines_compiled(double)
    assert not routines_compiled(lambda xp, x: 3.0 * x)


def test_the_code_does_not_depend_on_how_many_threads_compile_it(compiles, monkeypatch):
    monkeypatch.setenv("ANN_ACCEL_CACHE_DIR", "off")
    monkeypatch.setattr(build, "allowed_threads", lambda n_threads: n_threads)
    job, _ = random_case(0)
    objects, before = [], threading.active_count()
    for n_threads in (1, 4):
        forget()
        with (
            mock.patch.object(build, "MachineCode", wraps=build.MachineCode) as link,
            mock.patch("threading.Thread", wraps=threading.Thread) as thread,
            runner.load(n_threads, job),
        ):
            objects.append(link.call_args.args[1])
        assert thread.called == (n_threads > 1)
    assert objects[0] == objects[1]
    assert threading.active_count() == before


def test_a_later_llvmlite_needs_only_its_public_interface():
    script = """
import llvmlite.binding as llvm, llvmlite, types
llvmlite.__version__, llvm.ffi = "0.99.0", types.SimpleNamespace()
from ann_accel import MLPRegressor
MLPRegressor(max_iter=1, jit=True).fit([[0.0], [1.0]], [0.0, 1.0])
"""
    environment = os.environ | {"ANN_ACCEL_CACHE_DIR": "off"}
    command = [sys.executable, "-W", "ignore", "-c", script]
    assert subprocess.run(command, env=environment, check=False).returncode == 0


@pytest.mark.parametrize("collects", [False, True])
def test_importing_the_compiler_leaves_the_garbage_collector_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        _import_cpu_compiler.__wrapped__()
        assert gc.isenabled() == collects
    finally:
        gc.enable()
