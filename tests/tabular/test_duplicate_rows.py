"""Oversampled rows are recognised as duplicates, and rows that are equal by chance are not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ann_accel.tabular import features
from ann_accel.tabular.folds import duplicate_groups
from ann_accel.tabular.recipe import Recipe

N = 800
ADDRESSES = [f"user{i}@example.org" for i in range(N)]


def answers(random, width, levels, n=N):
    return pd.DataFrame({f"q{j}": random.integers(levels, size=n) for j in range(width)}).map(
        "v{}".format
    )


@pytest.fixture
def groups(infer):
    return lambda X, y: duplicate_groups(infer(X).parsed, np.asarray(y)[:, None])


@pytest.mark.parametrize(
    ("width", "levels", "has_address", "target", "copied"),
    [
        (4, 6, False, "classes", "all"),
        (6, 6, False, "classes", "all"),
        (0, 0, True, "numbers", "all"),
        (4, 6, True, "classes", "all"),
        (4, 6, False, "classes", "minority"),
        (5, 6, False, "classes", "minority"),
        (6, 6, False, "classes", "resample"),
        (5, 6, True, "classes", "resample"),
        (2, 200, False, "numbers", "resample"),
        (3, 4, False, "numbers", "resample"),
        (4, 8, False, "numbers", "resample"),
        (2, 300, False, "numbers", "minority"),
        (3, 4, False, "numbers", "minority"),
    ],
)
def test_copies_stay_with_their_row(groups, random, width, levels, has_address, target, copied):
    X = answers(random, width, levels)
    X = X.assign(address=ADDRESSES) if has_address else X
    n_ones = 40 if copied == "minority" else N // 2
    y = random.normal(size=N) if target == "numbers" else (np.arange(N) < n_ones).astype(int)
    extra = {
        "all": np.tile(np.arange(N), 4),
        "minority": random.integers(40, size=720),
        "resample": random.integers(N, size=3 * N),
    }
    rows = np.append(np.arange(N), extra[copied])
    found = groups(X.iloc[rows], y[rows])
    assert_array_equal(found, found[rows])


@pytest.mark.parametrize(("width", "levels"), [(1, 300), (2, 30), (3, 4), (4, 6), (8, 2)])
def test_rows_that_repeat_by_chance_are_not_copies(groups, random, width, levels):
    X = answers(random, width, levels, 3000)
    X["group"] = X["q0"].str[-1]
    effect = sum(random.normal(size=levels)[X[q].str[1:].astype(int)] for q in X.columns[:-1])
    noisy = effect + random.normal(size=3000)
    classes = [(effect > 0).astype(int), (effect > 1).astype(int), (noisy > 2).astype(int)]
    for y in (*classes, effect, noisy.round(), noisy.round(2), noisy.round(3).clip(0)):
        assert_array_equal(groups(X, y), np.arange(3000))


def test_many_sales_of_each_described_product_are_not_copies(groups, random):
    rows = random.integers(200, size=3000)
    X = answers(random, 4, 6, 200).assign(name=[f"p{i}" for i in range(200)])
    for y in (random.normal(size=200), random.integers(2, size=200)):
        assert_array_equal(groups(X.iloc[rows], y[rows]), np.arange(3000))


@pytest.mark.parametrize("kind", ["answers", "an address and one answer", "numeric targets"])
def test_oversampled_text_rows_are_copies(groups, random, kind):
    X = pd.DataFrame({j: random.choice(list("uvwxyz"), 800) for j in range(12)})
    if kind == "an address and one answer":
        X = X[[0]].assign(address=[f"{i}@example.org" for i in range(800)])
    y = random.normal(size=800) if kind == "numeric targets" else (np.arange(800) < 50).astype(int)
    rows = np.append(np.arange(800), random.integers(50, size=700))
    assert_array_equal(groups(X.iloc[rows], y[rows]), rows)


@pytest.mark.parametrize("noise", [0, 0.2])
def test_repeated_observations_of_a_product_are_not_copies(groups, random, noise):
    products = random.integers(200, size=3000)
    X = pd.DataFrame({name: [f"{name}{p}" for p in products] for name in ("name", "code", "url")})
    y = (products % 2) ^ (random.random(3000) < noise)
    assert_array_equal(groups(X, y), np.arange(3000))


def test_copies_do_not_make_the_means_of_noise_look_real(infer, random):
    rows = np.tile(np.arange(300), 10)
    builder = infer(answers(random, 2, 40, 300).iloc[rows])
    y, weight, draws = random.normal(size=(300, 20))[rows], np.ones(3000), np.random.RandomState(0)
    learned, _ = features.learn(builder.parsed, builder.schema, y, weight, rows, Recipe(), draws)
    assert sum(table.shape[1] - 1 for table in learned.means) <= 2  # of 40, by chance


@pytest.mark.parametrize("width", [0, 1, 3])
def test_an_address_is_not_kept_for_rows_that_only_repeat(infer, random, width):
    X = answers(random, width, 6).assign(address=ADDRESSES).iloc[random.integers(N, size=6 * N)]
    builder = infer(X)
    builder.forget_rare_categories(np.arange(len(X)))
    assert "example.org" not in str(builder.schema.categories)
    assert "fewer than 5 distinct rows" in builder.notes[0]


def test_the_address_of_many_distinct_rows_is_kept(infer):
    builder = infer(pd.DataFrame({"address": ADDRESSES[:20] * 10, "amount": range(200)}))
    builder.forget_rare_categories(np.arange(200))
    assert builder.schema.categories == [sorted(ADDRESSES[:20])]
