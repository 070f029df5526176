import shutil

import pytest

from fedcouple.strategies import CouplingFilter, DefendedStrategy
from tests.report.federation import run


@pytest.fixture(scope="session")
def undefended(tmp_path_factory):
    return run(DefendedStrategy, tmp_path_factory.mktemp("runs") / "undefended")


@pytest.fixture(scope="session")
def defended(tmp_path_factory):
    return run(CouplingFilter, tmp_path_factory.mktemp("runs") / "defended")


@pytest.fixture
def copy(undefended, tmp_path):
    """The undefended run, for a test to change."""
    return shutil.copytree(undefended, tmp_path / "it's a run")
