import pytest

from ann_accel.training.cost_model import Workload


@pytest.fixture
def compile_after(monkeypatch):
    """Takes the number of rows that repay compiling, and makes that the cost model's answer."""
    return lambda rows: monkeypatch.setattr(Workload, "break_even_rows", lambda *_: (0, rows))
