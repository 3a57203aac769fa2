"""What the generated CUDA C is made of, and what NVIDIA's compiler makes of it."""

import re
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from cuda_programs import compiled_by_nvrtc, program_for, training_job
from random_formulas import lstm_case
from random_jobs import random_case, random_sparse_case

from ann_accel import Perceptron, TabularRegressor
from ann_accel.backends.cuda import loops
from ann_accel.backends.cuda.launches import LibraryCall
from ann_accel.plan.graph import OPERATIONS

pytest.importorskip("cuda.bindings.nvrtc")
ARCHITECTURES = ["sm_75", "sm_90"]
SMALL, WIDE = ([64, 100, 10], 200), ([784, 1024, 1024, 10], 1024)
HEADLINE = [SMALL, WIDE, ([784, 100, 10], 200), ([784, 256, 128, 10], 128)]
HEADLINE += [([54, 128, 128, 7], 256), ([1024, 4096, 4096, 4096, 100], 8192)]


def test_every_recorded_operation_has_cuda_code():
    assert set(loops.OPERATIONS) == OPERATIONS


def test_a_small_network_takes_two_launches_a_step():
    launches = program_for(training_job(*SMALL)).layout.launches
    assert [isinstance(launch, LibraryCall) for launch in launches] == [False, False]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_library_applies_the_bias_and_relu_of_a_large_layer(precision):
    calls = program_for(training_job(*WIDE), precision).layout.calls
    forward = [call for call in calls if call.product.detail == "ab"]
    assert [(call.bias.shape, call.relu) for call in forward] == [((1, 1024), True)] * 2
    assert {call.product.detail for call in calls} == {"ab", "abT", "aTb"}


def test_bfloat16_keeps_hidden_layers_in_two_bytes_but_never_the_logits():
    layout = program_for(training_job([512, 2048, 2048, 100], 4096), "bfloat16").layout
    by_row = [buffer for buffer in layout.buffers if buffer.height < 0]
    assert {buffer.is_bfloat16 for buffer in by_row if buffer.stride == 2048} == {True}
    (logits,) = (c.result for c in layout.calls if c.result.by_row and c.result.shape[1] == 100)
    assert not layout.is_rounded(logits)


def assert_compiles_without_spills(source, architecture):
    result = compiled_by_nvrtc(source, architecture)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", result.log)) == {"0"}
    return result.ptx


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("sizes", "batch"), HEADLINE)
def test_nvrtc_gives_float32_code_wide_accesses_and_no_doubles(architecture, sizes, batch):
    job = training_job(sizes, batch)
    for source in {program_for(job, precision).source for precision in ("float32", "bfloat16")}:
        ptx = assert_compiles_without_spills(source, architecture)
        assert ".f64" not in ptx
        assert re.search(r"ld\.global[.\w]*\.v4\.[fbu]32", ptx)
        assert len(re.findall(r"st\.global\.v4\.[fbu]32", ptx)) >= 3  # a weight and its moments


CASES = [partial(random_case, seed) for seed in range(8)]
CASES += [partial(random_case, seed, recurrent=True) for seed in range(4)]
CASES += [partial(random_sparse_case, 0), partial(lstm_case, 5, 33, 9, "f")]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("case", range(len(CASES)))
def test_nvrtc_compiles_any_network_without_spills(architecture, case):
    job, _ = CASES[case]()
    ptx = assert_compiles_without_spills(program_for(job).source, architecture)
    has_doubles = any(array.dtype == np.float64 for array in (*job.state, *job.data))
    assert (".f64" in ptx) == has_doubles


@pytest.fixture
def sources(edit_kernels):
    """Collects the source of each module that is loaded."""
    seen = set()
    edit_kernels(lambda source: seen.add(source) or source)
    return seen


def test_nvrtc_compiles_the_kernels_of_a_table(sources):
    X = np.random.default_rng(0).normal(size=(30, 2))
    options = {"n_ensemble": 2, "hidden_layer_sizes": 4, "max_iter": 1, "random_state": 0}
    TabularRegressor(backend="cuda", **options).fit(X, X[:, 0]).predict(X)
    assert len(sources) > 1
    for source in sources:
        for architecture in ARCHITECTURES:
            assert_compiles_without_spills(source, architecture)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_nvrtc_compiles_the_perceptrons_kernel(sources, form):
    assert (
        Perceptron(penalty="elasticnet", backend="cuda").fit(form(np.eye(3)), range(3)).separated_
    )
    for source in sources:
        for architecture in ARCHITECTURES:
            assert_compiles_without_spills(source, architecture)
