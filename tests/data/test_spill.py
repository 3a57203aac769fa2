"""Temporary copies of data that exceeds `max_memory`: their width, and where they go."""

import os
import tempfile
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from ann_accel import MLPRegressor, Perceptron
from ann_accel.data import spill
from ann_accel.data.packed_rows import PackedRows

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

N = 2000
WHOLE = np.random.default_rng(0).integers(0, 100, (N, 8))
Y = WHOLE[:, 0] / 100
SMALL = {"hidden_layer_sizes": 4, "batch_size": 16, "max_iter": 2, "random_state": 0}
TIGHT = SMALL | {"max_memory": 1 << 16, "standardize": True}


@pytest.fixture
def files(monkeypatch):
    """Lists the temporary files, each with its directory and a descriptor that stays open."""
    made, create = [], tempfile.TemporaryFile

    def recorded(**options):
        file = create(**options)
        made.append(SimpleNamespace(directory=options["dir"], descriptor=os.dup(file.fileno())))
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", recorded)
    yield made
    for file in made:
        os.close(file.descriptor)


def largest(files):
    return max(os.fstat(file.descriptor).st_size for file in files)


def dataset(dtypes, mask=None):
    columns = [pa.array(WHOLE[:, i].astype(dtype), mask=mask) for i, dtype in enumerate(dtypes)]
    return ds.dataset(pa.table(columns, names=list("abcdefgh")))


def widened(data):
    return ds.dataset(data.to_table().cast(pa.schema([(n, "float64") for n in data.schema.names])))


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("dtypes", ["bbbbbbbb", "hhhhHHHH", "?bd?Bfqi", "bbbbbbbd"])
def test_a_streamed_copy_keeps_each_columns_width_and_changes_no_result(files, dtypes, has_gaps):
    data = dataset(dtypes, np.arange(N) % 7 == 6 if has_gaps else None)
    options = TIGHT | {"missing": "mean" if has_gaps else "error", "early_stopping": True}
    model = MLPRegressor(**options).fit(data, Y.astype(np.float32))
    assert largest(files) == N * (sum(np.dtype(code).itemsize for code in dtypes) + has_gaps)
    expected = MLPRegressor(**options).fit(widened(data), Y.astype(np.float32))
    assert_array_equal(model.coefs_[0], expected.coefs_[0])
    assert model.validation_scores_ == expected.validation_scores_


def test_half_precision_is_not_widened(files):
    X = zarr.array(WHOLE.astype(np.float16), chunks=(500, 8))
    MLPRegressor(**TIGHT | {"max_memory": 1 << 15}).fit(X, Y)
    assert largest(files) == X.nbytes


@pytest.mark.parametrize(
    "model", [MLPRegressor(**TIGHT, solver="lbfgs"), Perceptron(max_memory=1 << 16)], ids=repr
)
def test_a_mapped_copy_of_whole_numbers_keeps_their_width(files, model):
    data, y = dataset("bbbbbbbb"), WHOLE[:, 0] // 50
    predictions = model.fit(data, y).predict(data)
    assert largest(files) == WHOLE.size
    assert_allclose(predictions, model.fit(widened(data), y).predict(data))


def test_a_mapped_copy_is_widened_for_a_gap():
    data = dataset("bbbbbbbb", np.arange(N) == N - 1)
    model = MLPRegressor(**TIGHT, solver="lbfgs", missing="mean")
    assert_array_equal(model.fit(data, Y).coefs_[0], model.fit(widened(data), Y).coefs_[0])


def test_packing_keeps_the_extremes_of_each_dtype():
    dtypes = [np.dtype(code) for code in "bBhHiIq"]
    rows = np.array([[np.iinfo(d).min, np.iinfo(d).max, np.nan] for d in dtypes], float).T
    packed = PackedRows(3, dtypes, np.float64, has_missing=True)
    packed.add(rows)
    assert_array_equal(packed.result()[0:9], rows)


@pytest.fixture
def mounts(tmp_path, monkeypatch):
    """Makes `ram` the temporary directory and `disk` the fallback. Their types can be changed."""
    kinds = {"ram": "tmpfs", "disk": "ext4"}
    for name in kinds:
        (tmp_path / name / "tmp").mkdir(parents=True)

    def partitions(all):
        root = tmp_path.resolve()
        return [SimpleNamespace(mountpoint=str(root / n), fstype=k) for n, k in kinds.items()]

    monkeypatch.setattr(psutil, "disk_partitions", partitions)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "ram/tmp"))
    places = (str(tmp_path / "absent"), str(tmp_path / "disk/tmp"))
    monkeypatch.setattr(spill, "_USUALLY_ON_DISK", places)
    return kinds


@pytest.mark.parametrize(("kind", "place"), [("tmpfs", "disk"), ("ramfs", "disk"), ("xfs", "ram")])
def test_the_temporary_directory_is_used_unless_it_is_in_ram(tmp_path, mounts, files, kind, place):
    mounts["ram"] = kind
    MLPRegressor(**TIGHT).fit(dataset("dddddddd").to_table().to_reader(), Y)
    assert [file.directory for file in files] == [str(tmp_path / place / "tmp")] * 3


def test_the_lack_of_a_disk_is_reported(mounts):
    mounts["disk"] = "tmpfs"
    with pytest.warns(UserWarning, match="in RAM.*Point TMPDIR to a disk"):
        MLPRegressor(**TIGHT).fit(dataset("dddddddd"), Y)
