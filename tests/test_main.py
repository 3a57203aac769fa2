import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
from pathlib import Path
import sibling
from sklearn.linear_model import Perceptron
from sklearn.neural_network import MLPClassifier, MLPRegressor

model = MLPRegressor(max_iter=1).fit([[0], [1]], [0, 1])
classes = (Perceptron, MLPClassifier, type(model), type(model.to_sklearn()))
print(__name__, sys.argv[1:], model.backend, *(c.__module__.split(".")[0] for c in classes))
sys.exit(3)
"""


def run(*arguments):
    command = [sys.executable, "-m", "ann_accel", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_script_runs_on_our_estimators(tmp_path):
    (tmp_path / "sibling.py").touch()
    (script := tmp_path / "train.py").write_text(SCRIPT)
    result = run("--backend", "auto", script, "--backend", "its own")
    expected = "__main__ ['--backend', 'its own'] auto ann_accel ann_accel ann_accel sklearn\n"
    assert (result.stdout, result.returncode) == (expected, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.py"], "absent.py"), (["--backend", "tpu", __file__], "tpu")],
)
def test_a_bad_command_is_refused_before_anything_runs(arguments, message):
    result = run(*arguments)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_scikit_learns_own_tests_pass_on_our_classes(tmp_path):
    script = Path(__file__).parent / "support" / "their_tests.py"
    command = [sys.executable, "-m", "ann_accel", script]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert finished.returncode == 0, finished.stdout
