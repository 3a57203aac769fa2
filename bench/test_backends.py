"""CPU against CUDA, under pytest-benchmark: pytest bench"""

import pytest
from peers import fit_estimator
from workloads import HEADLINE, workload

import ann_accel

no_gpu = "cuda" not in ann_accel.available_backends()
pytestmark = [
    pytest.mark.parametrize("network", HEADLINE),
    pytest.mark.parametrize(
        "backend",
        [
            "cpu",
            pytest.param("cuda", marks=pytest.mark.skipif(no_gpu, reason="no usable CUDA GPU")),
        ],
    ),
]


def test_fit(benchmark, network, backend):
    work = workload(network)
    benchmark.group = f"fit {network}"
    arguments = (ann_accel, work, *work.data())
    loss = benchmark.pedantic(
        fit_estimator, arguments, {"backend": backend}, rounds=3, warmup_rounds=1
    )
    assert 0 < loss < 10


def test_predict(benchmark, network, backend):
    work = workload(network)
    X, y = work.data()
    benchmark.group = f"predict {network}"
    model = ann_accel.MLPClassifier(work.layers[1:-1], backend=backend, random_state=0)
    model.partial_fit(X, y, classes=range(work.layers[-1]))
    labels = benchmark.pedantic(model.predict, (X,), rounds=5, warmup_rounds=1)
    assert (labels == y).mean() > 1 / work.layers[-1]
