"""Layers with named parameters, and the one that CONTRIBUTING.md adds."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel.core.activations import ACTIVATIONS, Activation
from ann_accel.core.objective import Batch, LossScalars, Objective
from ann_accel.core.recurrent import recurrent
from ann_accel.core.sequential import multilayer

RELU = ACTIVATIONS["relu"]


def layer_norm_example(backend, jit):
    """Run the example on a backend, and return its variables."""
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text("utf-8")
    section = page.partition("### Adding a layer")[2].partition("\n## ")[0]
    source = "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    source, count = re.subn(r'select\("cpu", jit=True\)', f"select({backend!r}, {jit})", source)
    assert count == 1
    exec(source, variables := {})
    return variables


def test_layer_normalisation_trains_alike_on_every_backend(execution):
    actual = layer_norm_example(execution.get("backend", "cpu"), execution["jit"])["state"]
    expected = layer_norm_example("cpu", False)["state"]
    assert actual.history.is_compiled == execution["jit"]
    for name, array in expected.parameters.items():
        assert_allclose(actual.parameters[name], array, atol=1e-9)


def test_only_the_parameters_that_say_so_decay():
    example = layer_norm_example("cpu", False)
    network, parameters = example["network"], example["state"].parameters
    objective, batch = Objective(network, example["config"].loss), Batch(*example["examples"].data)
    plain, decayed = (
        objective.cost_and_gradient(np, [*parameters.values()], batch, LossScalars(1.0, decay))[1]
        for decay in (0.0, 2.0)
    )
    for name, a, b in zip(parameters, plain, decayed, strict=True):
        assert_allclose(b - a, 2 * parameters[name] * name.endswith("weights"), atol=1e-12)


def test_dropout_layers_leave_the_names_as_they_are():
    names = ["0.weights", "0.bias", "1.weights", "1.bias"]
    for dropout in (False, True):
        assert list(multilayer((3, 4, 2), RELU, dropout).parameters) == names


def test_recurrent_weights_come_last_and_belong_to_their_layers():
    network = recurrent((3, 4, 5, 2), RELU)
    assert list(network.parameters)[-2:] == ["0.feedback", "1.feedback"]
    assert network.layer_numbers == [0, 0, 1, 1, 2, 2, 0, 1]
    assert network.sizes == [3, 4, 5, 2]


def test_grouping_can_be_undone_unless_the_shapes_are_wrong():
    network, random = recurrent((3, 4, 5, 2), RELU), np.random.default_rng(0)
    parameters = {name: network.initial(random.uniform, name) for name in network.parameters}
    listed = [array for group in network.grouped(parameters).values() for array in group]
    restored = network.ungrouped(listed)
    assert list(restored) == list(parameters)
    for name, array in parameters.items():
        assert_array_equal(restored[name], array)
    assert network.ungrouped(listed[:-1]) is network.ungrouped(listed[::-1]) is None


def test_networks_compare_by_value():
    built = multilayer.__wrapped__((3, 4, 2), RELU)
    assert {built} == {multilayer((3, 4, 2), RELU)}
    assert built != multilayer((3, 4, 2), ACTIVATIONS["tanh"])


def test_an_activation_may_be_an_object_that_cannot_be_hashed():
    @dataclass
    class Scaled:
        factor: float

        def __call__(self, xp, z):
            return self.factor * z

    network = multilayer((1, 1, 1), Activation(Scaled(3.0), lambda xp, z, a: 3.0))
    parameters = [np.ones(shape) for shape in network.shapes]
    assert network.forward(np, parameters, np.ones((1, 1))).logits == 7
