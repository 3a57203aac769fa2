"""The import rules that import-linter cannot express. `pyproject.toml` has the others."""

import ast
from pathlib import Path

import ann_accel

PACKAGE = Path(ann_accel.__file__).parent


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_one_module_imports_private_names_of_scikit_learn():
    importers = {
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        if any(name.startswith("sklearn.") and "._" in name for name in imported_names(file))
    }
    assert importers == {"estimators/sklearn_compat.py"}
