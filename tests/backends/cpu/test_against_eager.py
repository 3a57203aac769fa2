"""Compiled steps against eager ones, on random networks, data and settings."""

import numpy as np
import pytest
import scipy.sparse

from ann_accel.backends import eager
from ann_accel.backends.cpu import runner, staffing
from ann_accel.backends.interface import Job, Steps
from ann_accel.core import optimizers, readouts
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.losses import LOSSES
from ann_accel.core.multilayer import Model
from ann_accel.core.steps import Accumulate, Predict, Train, TrainInParts

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 64, 65, 80, 100, 129, 200, 257, 300]
# Adam's epsilon is large so that the rounding of a near-zero gradient cannot decide a step.
SETTINGS = {
    optimizers.SGD: [0.01, 0.9],
    optimizers.NESTEROV: [0.01, 0.9],
    optimizers.ADAM: [0.01, 0.9, 0.99, 1e-2],
}
READOUTS = [*OUTPUTS.values(), readouts.largest]
READOUTS += [
    r.log_probability for r in (readouts.SOFTMAX, readouts.ONE_VS_ALL, readouts.MULTILABEL)
]


def pick(random, options):
    options = list(options)
    return options[random.integers(len(options))]


def random_features(random, rows, width, dtype):
    X = random.normal(size=(rows, width))
    forms = [
        lambda: X.astype(pick(random, "fd")),
        lambda: np.asfortranarray(X, dtype),
        lambda: X.repeat(2, axis=1)[::-1, ::2],
        lambda: np.round(X).astype(pick(random, "bhiq")),
        lambda: np.abs(X).astype(pick(random, "BHIQ?")),
        lambda: scipy.sparse.csr_array(np.where(X > 0.5, X, 0).astype(dtype)),
    ]
    return pick(random, forms)()


def random_case(seed, sizes=None, batch=None, dtype=None):
    random = np.random.default_rng(seed)
    dtype = np.dtype(dtype or pick(random, "fd"))
    sizes = sizes or [pick(random, WIDTHS) for _ in range(random.integers(2, 6))]
    batch = batch or pick(random, [1, 2, 5, 23, 32, 97, 200, 301])
    rows = 2 * batch + int(random.integers(1, batch + 1))
    parameters = [
        (random.normal(size=shape) / np.sqrt(2 * sizes[i] + 2)).astype(dtype)
        for i in range(len(sizes) - 1)
        for shape in (sizes[i : i + 2], sizes[i + 1])
    ]
    zeros = [np.zeros_like(array) for array in parameters]
    activation = pick(random, [entry for entry in ACTIVATIONS.values() if entry.slope])
    model = Model(activation, pick(random, LOSSES.values()), capped=pick(random, [False, True]))
    X, labels = (
        random_features(random, rows, sizes[0], dtype),
        random.integers(sizes[-1], size=(rows, 1)),
    )
    data = [X, pick(random, [labels, np.eye(sizes[-1])[labels[:, 0]]])]
    data += pick(random, [[], [random.random((rows, 1))]])
    optimizer = pick(random, SETTINGS)
    state, scalars = (
        parameters + zeros * optimizer.n_moments,
        [0.1 / batch, 0.01, *SETTINGS[optimizer]],
    )
    function, state, data, table = [
        (Train(model, optimizer), state, data, [scalars] * 3),
        (
            TrainInParts(model, optimizer),
            state + zeros,
            data,
            [[*scalars, last] for last in (0, 1, 1)],
        ),
        (Accumulate(model), parameters + zeros, data, [scalars[:2]] * 3),
        (Predict(activation, pick(random, READOUTS)), parameters, [X], [[]] * 3),
    ][seed % 4]
    order, starts = pick(random, [None, random.permutation(rows)]), np.arange(3) * batch
    steps = Steps(order, starts, np.minimum(batch, rows - starts), np.array(table, dtype=float))
    return Job(function, state, data, len(table[0]), batch), steps


def results(loaded, steps):
    with loaded as running:
        return [running.run(steps), *running.read(slice(None))]


def assert_matches_eager(job, steps):
    expected = results(eager.load(eager.NUMPY, None, job), steps)
    tolerance = 1e-4 if job.state[0].dtype == np.float32 else 1e-12
    for a, b in zip(results(runner.load(None, job), steps), expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(b), 1e-3)


@pytest.fixture
def poisoned(monkeypatch):
    """Fill new buffers with NaN, so that padding or stale memory that reaches a result shows."""
    allocate = runner.CompiledRunner._allocate

    def allocate_nans(self, workers):
        memory = allocate(self, workers)
        next(iter(memory.values()))[...] = np.nan  # The first buffer's view runs to the end.
        return memory

    monkeypatch.setattr(runner.CompiledRunner, "_allocate", allocate_nans)


@pytest.mark.parametrize("seed", range(40))
def test_random_case(poisoned, target, seed):
    assert_matches_eager(*random_case(seed + 100 * target.vector_bytes))


@pytest.mark.parametrize(
    ("sizes", "batch"), [([2100, 1100, 3], 9), ([3, 70, 2100], 9), ([300, 400, 2], 2100)]
)
def test_products_deeper_than_one_block(poisoned, sizes, batch):
    assert_matches_eager(*random_case(0, sizes, batch, "d"))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("shards", [0, 5])
def test_results_do_not_depend_on_the_threads(monkeypatch, poisoned, shards, seed):
    job, steps = random_case(seed)
    monkeypatch.setattr(runner, "shards_for", lambda layout, rows: shards)
    assert_matches_eager(job, steps)
    outcomes = []
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(runner, "most_threads", lambda *_, threads=threads: threads)
        outcomes.append([array.tobytes() for array in results(runner.load(None, job), steps)])
    assert outcomes[1:] == outcomes[:-1]


def test_results_survive_a_change_of_threads_at_every_step(monkeypatch):
    job, steps = random_case(0, [40, 70, 5], 200)
    expected = results(runner.load(1, job), steps)
    monkeypatch.setattr(runner, "most_threads", lambda *_: 3)
    monkeypatch.setattr(runner, "WORK_PER_CALL", 1)
    monkeypatch.setattr(
        staffing.Staffing, "report", lambda s, *_: setattr(s, "threads", s.threads % 3 + 1)
    )
    np.testing.assert_equal(results(runner.load(None, job), steps), expected)
