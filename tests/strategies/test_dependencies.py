"""Each way to install declares what it imports, and no example fetches fedcouple by name."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DROP_IN = ["strategies", "runs", "defence", "coupling"]


def declared(project):
    requirements = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    return {re.match(r"[\w.-]+", requirement)[0].lower() for requirement in requirements}


def imported(folder):
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def providers():
    return {
        module: {name.lower().replace("_", "-") for name in names}
        for module, names in packages_distributions().items()
    }


@pytest.mark.parametrize(("project", "folders"), [(".", ["."]), ("drop-in", DROP_IN)])
def test_all_that_is_imported_is_declared(project, folders, providers):
    modules = {module for folder in folders for module in imported(ROOT / "fedcouple" / folder)}
    outside, names = modules - sys.stdlib_module_names - {"fedcouple"}, declared(ROOT / project)
    assert "flwr" in outside
    assert [module for module in outside if not providers[module] & names] == []


def test_no_example_would_fetch_fedcouple_from_an_index():
    examples = [file.parent for file in ROOT.glob("examples/*/pyproject.toml")]
    assert examples and not any("fedcouple" in declared(example) for example in examples)
