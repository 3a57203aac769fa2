import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ann_accel.datasets.sampler import RowOrder, SamplerState
from ann_accel.datasets.split import Split


def shuffled(split, source, times):
    order = RowOrder(split, source)
    for _ in range(times):
        order.shuffle()
    return order


@pytest.mark.parametrize("split", [Split(50), Split(5000), Split(5000, 0.1, np.arange(5000) % 3)])
@pytest.mark.parametrize("through", [lambda b: b, lambda state: SamplerState(**state.for_saving())])
def test_a_saved_state_goes_on_as_if_unbroken(split, through):
    unbroken = shuffled(split, np.random.RandomState(0), 5)
    state = through(shuffled(split, np.random.RandomState(0), 2).state())
    for _ in range(2):  # Using it does not use it up.
        resumed = shuffled(split, state, 3)
        assert_array_equal(resumed.training, unbroken.training)
        assert_array_equal(resumed.validation, unbroken.validation)


def test_the_order_stays_out_of_pickles_by_default():
    assert (
        len(
            pickle.dumps(shuffled(Split(100_000), np.random.RandomState(0), 1).state().for_saving())
        )
        < 10_000
    )


def test_any_bit_generator_resumes():
    def random():
        return np.random.RandomState(np.random.PCG64(0))

    resumed = shuffled(Split(50), shuffled(Split(50), random(), 1).state(), 1)
    assert_array_equal(resumed.training, shuffled(Split(50), random(), 2).training)


@pytest.mark.parametrize("threaded_rows", [0, 100])
def test_prefetching_an_order_changes_nothing(monkeypatch, threaded_rows):
    monkeypatch.setattr("ann_accel.datasets.sampler.THREADED_ROWS", threaded_rows)
    plain, eager = (RowOrder(Split(50), np.random.RandomState(0)) for _ in range(2))
    for _ in range(3):
        plain.shuffle(), eager.shuffle()
        with eager.prefetching(np.random.RandomState.shuffle):
            assert_array_equal(eager.training, plain.training)
        assert_array_equal(eager.training, plain.training)
    assert_array_equal(*(shuffled(Split(50), o.state(), 1).training for o in (plain, eager)))
