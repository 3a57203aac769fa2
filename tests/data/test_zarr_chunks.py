"""A Zarr store that lacks chunks is named, with the chunks and their rows."""

import numpy as np
import pytest
import zarr

from ann_accel import MLPRegressor, Perceptron, RNNRegressor
from ann_accel.data.tables import Table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(95, 4))
Y = 1 + np.arange(95) % 2
SMALL = {"hidden_layer_sizes": 2, "max_iter": 1}


@pytest.mark.parametrize("model", [MLPRegressor(**SMALL), Perceptron()], ids=repr)
@pytest.mark.parametrize(
    ("layout", "key", "count", "rows"),
    [
        ({"chunks": (10, 2)}, "c/9/1", 20, "90 to 94"),
        ({"chunks": (10, 4), "zarr_format": 2}, "3.0", 10, "30 to 39"),
        ({"chunks": (10, 4), "shards": (40, 4)}, "c/1/0", 3, "40 to 79"),
    ],
)
def test_absent_chunks_of_x_are_named(tmp_path, model, layout, key, count, rows):
    array = zarr.open_group(tmp_path, zarr_format=layout.get("zarr_format", 3)).create_array(
        "X", data=X, **{name: value for name, value in layout.items() if name != "zarr_format"}
    )
    model.fit(array, Y).score(array, Y)  # A whole store gives no warning, which would be an error.
    (tmp_path / "X" / key).unlink()
    for call in (model.fit, model.partial_fit, model.score, lambda X, _: model.predict(X)):
        with pytest.warns(UserWarning, match=rf"1 of the {count} .* X .*{key} \(rows {rows}\)"):
            call(array, Y)


@pytest.mark.parametrize("argument", ["y", "sample_weight", "y_val"])
def test_absent_chunks_of_targets_and_weights_are_named(argument):
    half = zarr.create_array({}, shape=Y.shape, chunks=(5,), dtype="int8")
    half[:50] = Y[:50]
    arguments = {"y": Y, "X_val": X, "y_val": Y, argument: half}
    with pytest.warns(UserWarning, match=r"9 of the 19 .*c/10 \(rows 50 to 54\).* and 4 more"):
        MLPRegressor(**SMALL).fit(X, **arguments)


def test_absent_chunks_of_sequences_are_named():
    block = zarr.create_array({}, shape=(4, 3, 2), chunks=(2, 3, 2), dtype="float64")
    with pytest.warns(UserWarning, match="2 of the 2 Zarr chunks of X are"):
        RNNRegressor(**SMALL).fit(block, Y[:4])
    with pytest.warns(UserWarning, match=r"chunks of X\[1\] are"):
        RNNRegressor(**SMALL).fit([zarr.array(X), zarr.zeros((5, 4))], Y[:2])


def test_the_remedy_for_chunks_that_really_are_empty_works():
    config = {"write_empty_chunks": True}
    array = zarr.create_array({}, data=0 * abs(X), chunks=(10, 4), config=config)
    assert MLPRegressor(**SMALL).fit(array, Y).t_ == len(X)


def test_absent_chunks_of_a_raw_table_are_named(tmp_path):
    X = zarr.create_array(tmp_path / "X", data=np.ones((30, 2)), chunks=(10, 2))
    Table(X)
    (tmp_path / "X/c/1/0").unlink()
    with pytest.warns(UserWarning, match="1 of the 3 Zarr chunks of X_val.*rows 10 to 19"):
        Table(X, "X_val")
