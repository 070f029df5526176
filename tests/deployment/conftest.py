import contextlib
import subprocess

import pytest

from tests.deployment.harness import Commands, Network


@pytest.fixture
def commands(tmp_path):
    with contextlib.closing(Commands(tmp_path)) as commands:
        yield commands


@pytest.fixture
def network(tmp_path):
    with contextlib.closing(Network(tmp_path)) as network:
        try:
            network.open()
            subprocess.run([*network.on("server"), "true"], check=True, capture_output=True)
        except OSError, subprocess.CalledProcessError:
            pytest.skip("network namespaces need root and iproute2")
        yield network
