"""`train_many`, with members that differ as a search's or a cross-validation's would."""

import numpy as np
import pytest
from numpy.testing import assert_equal
from small_problem import CONFIG, NETWORK, context, dataset, new_state, trained

from ann_accel.core.schedules import Schedule
from ann_accel.training.context import Deadline
from ann_accel.training.ensemble import Task, train_many

PATIENT = CONFIG._replace(shuffle=True, early_stopping=True)
# The first member, and then one for each way of differing from it.
MEMBERS = [
    (0, np.arange(12), PATIENT),
    (1, np.arange(12), PATIENT),
    (0, np.arange(12, 24), PATIENT),
    (0, np.arange(30), PATIENT),  # This one has fewer steps in an epoch.
    (0, np.arange(12), PATIENT._replace(alpha=5.0)),
    (0, np.arange(12), PATIENT._replace(schedule=Schedule(0.01))),
    (0, np.arange(12), PATIENT._replace(max_iter=2)),
]


def tasks():
    return [Task(dataset(held_out), config, new_state(seed)) for seed, held_out, config in MEMBERS]


@pytest.mark.parametrize("n_threads", [1, 3])
def test_each_member_is_what_training_it_alone_gives(execution, n_threads):
    states = train_many(NETWORK, tasks(), context(**execution, n_threads=n_threads))
    for state, task in zip(states, tasks(), strict=True):
        alone = trained(context(**execution), task.state, task.dataset, **task.config._asdict())
        assert_equal(state.parameters, alone.parameters)
        assert_equal(vars(state.history), vars(alone.history))
    assert len({state.history.losses[-1] for state in states}) == len(MEMBERS)
    assert [state.n_rows for state in states] == [48, 48, 48, 30, 48, 48, 48]


def test_the_members_share_one_function_to_train_and_one_to_validate(loads):
    train_many(NETWORK, tasks(), context(jit=True))
    assert (len(loads), len({load.job.function for load in loads})) == (2 * len(MEMBERS), 2)


@pytest.mark.parametrize(
    ("shares_time", "max_iters", "epochs"),
    [
        (True, [99, 99, 99], [4, 4, 4]),
        (True, [2, 99, 99], [2, 5, 5]),  # The time that one leaves goes to the others.
        (False, [99, 99, 99], [12, 0, 0]),
        (False, [8, 8, 8], [8, 4, 0]),
    ],
)
def test_the_time_is_shared_or_taken_in_turn(epoch_clock, shares_time, max_iters, epochs):
    configs = [CONFIG._replace(max_iter=n) for n in max_iters]
    timed = [Task(dataset(), config, new_state(), epoch_clock) for config in configs]
    states = train_many(NETWORK, timed, context(n_threads=1, deadline=Deadline(12)), shares_time)
    assert [len(state.history.losses) for state in states] == epochs
    assert [bool(state.parameters) for state in states] == [n > 0 for n in epochs]


def test_one_members_error_stops_the_others_and_leaves_the_deadline_as_it_was(execution):
    endless, failing = CONFIG._replace(max_iter=10**9), CONFIG._replace(schedule=Schedule(1e30))
    members = [Task(dataset(), config, new_state()) for config in (failing, endless)]
    within = context(**execution, n_threads=2)
    with pytest.raises(ValueError, match="diverged"):
        train_many(NETWORK, members, within)
    assert within.has_time()
