import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from ann_accel import LossCurveDisplay, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(60, 3))


def test_both_curves_and_the_best_epoch_are_drawn():
    model = MLPRegressor(max_iter=4, warm_start=True, random_state=0).fit(X, X[:, 0])
    model.set_params(early_stopping=True).fit(X, X[:, 0])
    display = LossCurveDisplay.from_estimator(model, ax=Figure().add_subplot())
    training, validation, best = (np.array(line.get_data()).tolist() for line in display.lines_)
    assert training == [list(range(1, 9)), model.loss_curve_]
    assert validation == [[5, 6, 7, 8], model.validation_loss_curve_]
    assert best[0][0] == 5 + np.argmax(model.validation_scores_)
    assert (display.ax_.get_xlabel(), display.ax_.get_yscale()) == ("Epoch", "linear")


def test_a_steep_curve_gets_a_logarithmic_axis():
    display = LossCurveDisplay(loss=[100, 1, 0.1]).plot(Figure().add_subplot(), color="red")
    assert (display.ax_.get_yscale(), display.lines_[0].get_color()) == ("log", "red")


def test_what_is_lacking_is_named(monkeypatch):
    with pytest.raises(ValueError, match="loss_curve_"):
        LossCurveDisplay.from_estimator(MLPRegressor(solver="lbfgs", max_iter=1).fit(X, X))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install"):
        LossCurveDisplay(loss=[1]).plot()
