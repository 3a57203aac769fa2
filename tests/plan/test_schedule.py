import numpy as np
import pytest
from random_formulas import lstm_step

from ann_accel.core.activations import ACTIVATIONS, softmax
from ann_accel.core.losses import LOSSES
from ann_accel.core.objective import Objective
from ann_accel.core.optimizers import ADAM
from ann_accel.core.sequential import multilayer
from ann_accel.core.steps import Predict, Train
from ann_accel.plan.graph import ROWS, STEPS, UnsupportedError
from ann_accel.plan.schedule import schedule
from ann_accel.plan.trace import trace

FLOAT = np.dtype(np.float32)
SHAPES = [(6, 9), (9,), (9, 4), (4,)]
TRAIN = Train(Objective(multilayer((6, 9, 4), ACTIVATIONS["relu"]), LOSSES["log_loss"]), ADAM)


def test_a_training_step_is_rows_then_weights_then_the_loss():
    plan = schedule(*trace(TRAIN, FLOAT, SHAPES * 3, [(ROWS, 6), (ROWS, 1)], 12))
    rows, weights, loss = ([group.shape for group in stage] for stage in plan.stages)
    assert (rows, loss) == ([None], [(1, 1)])
    assert set(weights) == {(6, 9), (1, 9), (9, 4), (1, 4), (1, 1)}
    assert plan.steps_overlap


def test_the_update_is_one_loop_after_its_gradient():
    plan = schedule(*trace(TRAIN, FLOAT, SHAPES * 3, [(ROWS, 6), (ROWS, 1)], 12))
    gradient, update = next(group for group in plan.stages[1] if group.shape == (6, 9)).kernels
    assert [node.detail for node in gradient.nodes] == ["aTb"]
    ops = [node.op for node in update.nodes]
    assert (ops.count("store_state"), ops.count("tile_sums")) == (3, 1)


@pytest.mark.parametrize("sharded", [False, True])
def test_workers_exchange_rows_or_partial_sums(sharded):
    plan = schedule(*trace(TRAIN, FLOAT, SHAPES * 3, [(ROWS, 6), (ROWS, 1)], 12, sharded))
    assert any(node.shape[0] == ROWS for node in plan.shared) != sharded


def test_prediction_is_one_stage_that_shares_nothing():
    plan = schedule(
        *trace(
            Predict(multilayer((6, 9, 4), ACTIVATIONS["tanh"]), softmax),
            FLOAT,
            SHAPES,
            [(ROWS, 6)],
            0,
        )
    )
    assert (len(plan.stages), plan.shared) == (1, set())


def test_repeats_are_merged_and_unused_values_dropped():
    def function(xp, state, data, scalars):
        xp.log(data[0])
        return state, xp.exp(data[0]) + xp.exp(data[0])

    plan = schedule(*trace(function, FLOAT, [], [(ROWS, 3)], 0))
    assert [node.op for node in plan.nodes] == ["data", "exp", "add", "store_output"]


def test_an_lstm_slices_its_gates_within_one_loop():
    plan = schedule(*trace(lstm_step, FLOAT, [(8, 20), (20,)], [(STEPS, 3), (ROWS, 5)], 1))
    loops = [[node.op for node in kernel.nodes] for kernel in plan.kernels]
    (gates,) = (ops for ops in loops if "exp" in ops)
    assert (gates.count("window"), gates.count("exp"), gates.count("store_carry")) == (4, 3, 2)


def test_a_very_deep_network_is_scheduled():
    network = multilayer((3,) * 201, ACTIVATIONS["relu"])
    step = Train(Objective(network, LOSSES["log_loss"]), ADAM)
    plan = schedule(*trace(step, FLOAT, network.shapes * 3, [(ROWS, 3), (ROWS, 1)], 12))
    assert sum(node.op == "store_state" for node in plan.nodes) == 1200


def test_state_is_not_overwritten_under_a_reader():
    recorded = trace(lambda xp, s, d, _: ([2 * s[0]], d[0] @ s[0]), FLOAT, [(3, 3)], [(ROWS, 3)], 0)
    with pytest.raises(UnsupportedError, match="still reads"):
        schedule(*recorded)
