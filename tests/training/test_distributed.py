"""Three real MPI ranks on this machine. `support/ranks_job.py` has what they run."""

import pickle
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import ranks_job
from numpy.testing import assert_allclose
from ranks_job import CREEPING, EQUAL, FULL, LABELS, RARE, VALIDATED, X, Y
from sklearn.base import clone

from ann_accel import MLPRegressor
from ann_accel.backends import select
from ann_accel.training import distributed

MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if not MPIEXEC.exists():
        pytest.skip("needs the mpich wheel")
    folder = tmp_path_factory.mktemp("ranks")
    command = [MPIEXEC, "-launcher", "fork", "-n", "3", sys.executable, ranks_job.__file__, folder]
    subprocess.run(command, check=True, timeout=300)
    by_rank = [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(3)]
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


@pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich wheel")
def test_the_manuals_job_ends_when_a_rank_lacks_its_file(tmp_path):
    page = (Path(__file__).parents[2] / "docs/large-data.md").read_text("utf-8")
    (tmp_path / "train.py").write_text(re.search(r"# train\.py\n(.*?)```", page, re.DOTALL)[1])
    arguments = re.search(r"mpiexec -n 4 python (.*?) +#", page)[1].split()
    np.save(tmp_path / "X0.npy", X)
    np.save(tmp_path / "y0.npy", LABELS)
    command = [MPIEXEC, "-launcher", "fork", "-n", "2", sys.executable, *arguments]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert job.returncode != 0
    assert "X1.npy" in job.stderr


@pytest.fixture
def model(results, distance):
    """Gives a case's model, which has to be the same on every rank."""

    def of(case):
        first, *others = results[case]
        assert not isinstance(first, Exception), first
        for other in others:
            assert distance(other, first) == 0
            assert (other.loss_, other.n_iter_, other.t_) == (first.loss_, first.n_iter_, first.t_)
        return first

    return of


@pytest.mark.parametrize("case", EQUAL)
def test_full_batches_match_one_process(model, distance, case):
    template, *data = EQUAL[case]
    alone = clone(template).fit(*data)
    assert distance(model(case), alone) < 1e-10
    assert_allclose([model(case).loss_, model(case).t_], [alone.loss_, alone.t_], rtol=1e-10)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rare_heavy_row_keeps_its_weight(model, shuffle):
    alone = MLPRegressor(**CREEPING | {"batch_size": len(X)}).fit(X, Y, RARE)
    assert model(f"rare {shuffle}").loss_ == pytest.approx(alone.loss_, rel=1e-6)


@pytest.mark.parametrize("case", VALIDATED)
def test_validation_covers_all_shards(model, distance, case):
    alone = clone(VALIDATED[case]).fit(X, LABELS, X_val=X + 0.3, y_val=LABELS)
    assert_allclose(model(case).validation_scores_, alone.validation_scores_)
    assert_allclose(model(case).validation_loss_curve_, alone.validation_loss_curve_)
    assert distance(model(case), alone) < 1e-10


def test_the_batch_size_is_that_of_all_ranks_together(model):
    alone = MLPRegressor(**FULL | {"batch_size": 16}).fit(X, Y)
    assert model("batches")._resume.optimizer.updates == alone._resume.optimizer.updates
    assert_allclose(model("batches").loss_curve_, alone.loss_curve_, rtol=0.01)
    assert np.isfinite([model("unseeded").loss_, model("tiny batches").loss_]).all()


def test_models_that_start_apart_end_the_same(model, results):
    assert model("ensemble").n_iter_ == 8
    for each in results["warm"]:
        assert (each.predict(X) == model("warm").predict(X)).all()


def test_all_ranks_stop_together(model):
    assert model("stopped by one").n_iter_ == 3
    assert model("timed").n_iter_ < 10**6


def test_a_checkpoint_resumes_all_ranks(model, distance):
    assert distance(model("resumed"), model("batches")) == 0


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("bad data", ["Rank 1 failed", "contains NaN", "contains NaN"]),
        ("emptied", ["Rank 1 failed", "Every row", "Every row"]),
        ("bad setting", ["Rank 1 failed", "alpha", "alpha"]),
        ("late error", ["Rank 2 failed with ZeroDivisionError", "Rank 2", "division by zero"]),
        ("other setting", ["differ in alpha"] * 3),
        ("other columns", ["differ in their layers"] * 3),
        ("diverged", ["diverged"] * 3),
    ],
)
def test_an_error_on_one_rank_ends_all(results, case, words):
    for error, word in zip(results[case], words, strict=True):
        assert isinstance(error, Exception)
        assert word in str(error)


def test_neighbours_share_out_gpus_and_cores(card, monkeypatch):
    monkeypatch.setattr(distributed.joblib, "cpu_count", lambda **_: 12)
    second = object.__new__(distributed.MPIGroup)
    second.size = 4
    second.rank, second.all_gather = 2, lambda place: [place, ("elsewhere", None), place, place]
    assert distributed.rank_backend(second, select("cpu"), "cpu").n_threads == 4
    with distributed.rank_backend(second, select("cuda"), "cuda").library.scope():
        assert card.current == 1


def test_comm_must_be_a_communicator():
    with pytest.raises(TypeError, match="mpi4py"):
        MLPRegressor().fit(X, Y, comm="world")
