import numpy as np
import pytest

from ann_accel.data.tables import Table
from ann_accel.tabular.schema_builder import SchemaBuilder


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def infer():
    """Returns the `SchemaBuilder` of a table, given the positions of any listed categories."""
    return lambda X, listed=(): SchemaBuilder(Table(X), listed, slice(None))
