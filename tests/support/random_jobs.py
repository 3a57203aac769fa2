"""Random networks, data and settings, for comparing a compiled backend with eager NumPy."""

from functools import partial

import numpy as np
import scipy.sparse

from ann_accel.backends import eager
from ann_accel.backends.interface import Steps
from ann_accel.core import optimizers, readouts
from ann_accel.core.activations import ACTIVATIONS, OUTPUTS
from ann_accel.core.losses import LOSSES
from ann_accel.core.objective import LossScalars, Objective
from ann_accel.core.recurrent import recurrent as recurrent_network
from ann_accel.core.sequential import multilayer
from ann_accel.core.steps import (
    Accumulate,
    Evaluate,
    HiddenOutput,
    Predict,
    Preprocessed,
    Train,
    TrainOnMicrobatch,
    UpdateScalars,
)
from ann_accel.core.transforms import Standardize
from ann_accel.datasets.examples import Examples
from ann_accel.training.executor import make_job

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 64, 65, 80, 100, 129, 200, 257, 300]
# Adam's epsilon is large so that the rounding of a near-zero gradient cannot decide a step.
SETTINGS = {
    optimizers.SGD: [0.01, 0.9],
    optimizers.NESTEROV: [0.01, 0.9],
    optimizers.ADAM: [0.01, 0.9, 0.99, 1e-2],
}
READOUTS = [*(output.function for output in OUTPUTS.values()), readouts.argmax]
READOUTS += [
    r.log_probability for r in (readouts.SOFTMAX, readouts.ONE_VS_ALL, readouts.MULTILABEL)
]


def pick(random, options):
    options = list(options)
    return options[random.integers(len(options))]


def random_features(random, rows, width, dtype, sparse=True):
    X = random.normal(size=(rows, width))
    forms = [
        lambda: X.astype(pick(random, "fd")),
        lambda: np.asfortranarray(X, dtype),
        lambda: X.repeat(2, axis=1)[::-1, ::2],
        lambda: np.round(X).astype(pick(random, "bhiq")),
        lambda: np.abs(X).astype(pick(random, "BHIQ?")),
        lambda: scipy.sparse.csr_array(np.where(X > 0.5, X, 0).astype(dtype)),
    ]
    return pick(random, forms if sparse else forms[:-1])()


def random_case(seed, sizes=None, batch=None, dtype=None, recurrent=False):
    random = np.random.default_rng(seed)
    dtype = np.dtype(dtype or pick(random, "fd"))
    widths = WIDTHS[:-3] if recurrent else WIDTHS
    sizes = sizes or [pick(random, widths) for _ in range(random.integers(2 + recurrent, 6))]
    batch = batch or pick(
        random, [1, 2, 5, 23, 32, 53] if recurrent else [1, 2, 5, 23, 32, 97, 200, 301]
    )
    rows = 2 * batch + int(random.integers(1, batch + 1))
    activation = pick(random, [entry for entry in ACTIVATIONS.values() if entry.slope])
    loss, bounds, stepwise = pick(random, LOSSES.values()), None, False
    build = partial(multilayer, tuple(sizes), activation)
    if recurrent:
        fed_back = pick(random, [None, OUTPUTS[loss.output]])
        stepwise = pick(random, [False, True])
        build = partial(recurrent_network, tuple(sizes), activation, fed_back, stepwise)
        bounds = np.append(0, random.integers(1, 8, rows).cumsum())
    steps = bounds[-1] if recurrent else rows
    parameters = [
        (random.normal(size=shape) / np.sqrt((8 if recurrent else 2) * max(*shape, 2))).astype(
            dtype
        )
        for shape in build().shapes
    ]
    zeros = [np.zeros_like(array) for array in parameters]
    capped, dropout = (pick(random, [False, True]) for _ in range(2))
    network = build(dropout)
    model = Objective(network, loss, capped)
    X = random_features(random, steps, sizes[0], dtype, sparse=not recurrent)
    labels = random.integers(sizes[-1], size=(steps if stepwise else rows, 1))
    y = pick(random, [labels, np.eye(sizes[-1])[labels[:, 0]]])
    weight = pick(random, [None, random.random(labels.shape)])
    statistics = pick(random, [(), (), list(random.random((3, sizes[0])).astype(dtype))])
    if statistics and isinstance(X, np.ndarray) and X.dtype.kind == "f":
        X[random.random(X.shape) < 0.1] = np.nan
    examples = Examples(
        X, y, weight, bounds, stepwise, Standardize(*statistics) if statistics else None
    )

    optimizer, flags = pick(random, SETTINGS), [pick(random, [False, True]) for _ in range(2)]
    terms = LossScalars(0.1 * rows / batch / len(labels), 0.01, 0.7, 0.3, random.integers(2**32))
    state = parameters + zeros * len(optimizer.moments)
    table = [[*terms, *UpdateScalars(0.99, 0.05, last), *SETTINGS[optimizer]] for last in (0, 1, 1)]
    if seed % 4 == 0:
        function = Train(model, optimizer, *flags)
    elif seed % 4 == 1:
        function, state = TrainOnMicrobatch(model, optimizer, *flags), state + zeros
    elif seed % 8 == 2:
        function, state, table = Accumulate(model), parameters + zeros, [terms] * 3
    elif seed % 8 == 6:
        function = Evaluate(model, pick(random, READOUTS))
        state, table = [*parameters, np.zeros(1, dtype)], [terms] * 3
    else:
        hidden = [HiddenOutput(network, 0)] * (len(sizes) > 2)
        function = pick(random, [Predict(network, pick(random, READOUTS))] * 3 + hidden)
        state, table, examples = parameters, [[]] * 3, examples._replace(y=None, weight=None)
    order, starts = pick(random, [None, random.permutation(rows)]), np.arange(3) * batch
    steps = Steps(order, starts, np.minimum(batch, rows - starts), np.array(table, dtype=float))
    return make_job(function, state, examples, len(table[0]), batch), steps


def random_sparse_case(seed, **options):
    """Return a job that multiplies entry by entry, with empty rows and unsorted duplicates."""
    job, steps = random_case(seed, **options)
    if isinstance(job.function, Preprocessed):
        job = job._replace(function=job.function.step, state=job.state[:-3])
    random, (rows, width) = np.random.default_rng(seed), job.data[0].shape
    indptr = np.append(0, random.integers(5, size=rows).cumsum()).astype(pick(random, "iq"))
    indices = random.integers(width, size=indptr[-1], dtype=indptr.dtype)
    values = random.normal(size=len(indices)).astype(job.state[0].dtype)
    X = scipy.sparse.csr_array((values, indices, indptr), (rows, width))
    return job._replace(data=[X, *job.data[1:]], stays_sparse=True), steps


def results(loaded, steps, download=np.asarray):
    with loaded as running:
        return [download(running.run(steps)), *running.read(slice(None))]


def assert_matches_eager(load, job, steps, download=np.asarray, tolerance=None):
    expected = results(eager.load(eager.NUMPY, None, job), steps)
    tolerance = tolerance or (1e-4 if job.state[0].dtype == np.float32 else 1e-12)
    for a, b in zip(results(load(job), steps, download), expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(b), 1e-3)
