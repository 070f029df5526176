import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from fedcouple.launch.processes import OFFLINE
from fedcouple.locations import CACHE_VARIABLE

os.environ.update(OFFLINE)  # Flower reads these on import, so nothing above may import it

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Shares the tests out among `make test`'s workers, a file at a time, so that its fixtures run once.

    Deployments have deadlines, so no two run at once. Files with processes go first, and quick ones even
    out the end.
    """
    if not hasattr(config, "workerinput"):
        return
    slow = {item.path for item in items if item.get_closest_marker("flower")}
    items.sort(key=lambda item: (item.path not in slow, item.path.parent.name != "deployment"))
    for item in items:
        is_deployment = item.path in slow and item.path.parent.name == "deployment"
        item.add_marker(
            pytest.mark.xdist_group("deployment" if is_deployment else item.nodeid.partition("::")[0])
        )


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def task_identity():
    """Flower's runtime sets this in every app process, and no message can be made without it."""
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, 1


@pytest.fixture(autouse=True)
def log_level(caplog):
    """Commands that run in the test's process silence Flower's logger. caplog puts its level back."""
    caplog.set_level(logging.INFO, "flwr")


@pytest.fixture(params=["dense", "blocked"])
def storage(request, monkeypatch):
    """Runs a test as it is, and again with small models read in blocks, as large ones are."""
    if request.param == "blocked":
        monkeypatch.setattr("fedcouple.defence.updates.DENSE_VALUES", 0)
        monkeypatch.setattr("fedcouple.defence.updates.BLOCK_VALUES", 1)
        monkeypatch.setattr("fedcouple.defence.evidence.BLOCK_VALUES", 1)
