"""docker/compose.yaml's own commands, with a network namespace in the place of each container."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from flwr.supercore.protobuf.client import ProtobufRequestContext
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcouple.launch.credentials import ClientCredentials
from fedcouple.launch.gateway.fleet import ENDPOINTS
from tests.deployment.harness import rounds_of

DOCKER = Path(__file__).parents[2] / "docker"
COMPOSE_TEXT = (DOCKER / "compose.yaml").read_text()
SERVICES = yaml.safe_load(re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", COMPOSE_TEXT))["services"]
CLIENTS = [name for name in SERVICES if name.startswith("client")]
ODD_SPELLINGS = [
    "/v1/fleet/../{}",
    "/v1/fleet/%2e%2e/{}",
    "/v1/fleet/..%2f{}",
    "/v1/fleet/%252e%252e%252f{}",
    "/v1/fleet/..\\{}",
    "/v1/fleet/..;/{}",
    "/v1/fleet/get-run/../../{}",
    "/v1/fleet/get-run%3f/../../{}",
    "/v1/fleet/get-run%00/../../{}",
    "/v1/{}?/v1/fleet/get-run",
    "//v1/{}",
    "/V1/{}",
    "/v1/./{}/",
    "https://localhost/v1/{}",
]


def write_compose(*options):
    return subprocess.check_output([sys.executable, DOCKER / "write_compose.py", *options], text=True)


def test_the_compose_file_is_what_its_script_writes():
    assert write_compose() == COMPOSE_TEXT


def test_each_container_sees_only_its_own_key():
    services = yaml.safe_load(write_compose("--honest", "9", "--malicious", "3"))["services"]
    del services["setup"]
    assert len(services) == 13
    assert sum("--malicious" in service["command"] for service in services.values()) == 3
    for name, service in services.items():
        keys = [volume for volume in service["volumes"] if not volume.startswith("./runs:")]
        assert keys == [f"{name}:/credentials/{name}:ro"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_reads_the_file_as_these_tests_do():
    command = ["docker-compose", "-f", DOCKER / "compose.yaml", "config", "--format", "json"]
    resolved = json.loads(subprocess.check_output(command))["services"]
    for name in ("server", *CLIENTS):
        assert resolved[name]["command"] == shlex.split(SERVICES[name]["command"])


def signed_headers(credentials):
    request = httpx.Request("POST", "https://server", headers={"content-type": "application/protobuf"})
    signer = NodeAuthHttpInterceptor(credentials.key, credentials.key.public_key())
    signer.intercept(ProtobufRequestContext("", None, request), lambda _: None)
    return dict(request.headers)


def assert_only_the_fleet_api_answers(network, folder):
    credentials = ClientCredentials(folder / "credentials" / "client-0")
    allowed = {("POST", f"/v1/fleet/{route}") for route in ENDPOINTS}
    forbidden = [route for route in PROTOBUF_REQUEST_TYPES if route not in allowed]
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task"} <= {path for _, path in forbidden}
    forbidden += [("GET", path) for path in ("/", "/health", "/docs", "/openapi.json")]
    for route in ("control/list-runs", "runtime/acquire-task"):
        forbidden += [("POST", spelling.format(route)) for spelling in ODD_SPELLINGS]
    table = subprocess.check_output([*network.on("server"), "cat", "/proc/net/tcp"], text=True)
    listening = [int(row.split()[1][-4:], 16) for row in table.splitlines()[1:] if row.split()[3] == "0A"]
    assert len(listening) == 2  # the gateway and the SuperLink
    plan = {
        "host": "server",
        "port": 9092,
        "authority": str(credentials.authority),
        "headers": signed_headers(credentials),
        "requests": [("POST", "/v1/fleet/get-run"), *forbidden],
        "ports": listening,
    }
    (folder / "plan.json").write_text(json.dumps(plan))
    probe = [sys.executable, "-P", Path(__file__).with_name("probe.py"), folder / "plan.json"]
    found = json.loads(subprocess.check_output([*network.on("client-0"), *probe]))
    assert found["ports"] == [9092]
    assert {request: code for request, code in found["statuses"].items() if code != 404} == {
        "POST /v1/fleet/get-run": 200
    }


@pytest.mark.flower
def test_the_demo_bans_the_attackers_and_nobody_else(network, commands, tmp_path):
    def start(name):
        service = SERVICES[name]
        words = [*service["entrypoint"], *service["command"]] if name == "setup" else None
        words = words or ["fedcouple", *shlex.split(service["command"])]
        words = [re.sub(r"(?<!\S)/(credentials|srv)\b", rf"{tmp_path}/\1", word) for word in words]
        health = {"FEDCOUPLE_HEALTH_FILE": str(tmp_path / f"{name}.healthy")}
        return commands.start(*network.on(name), *words, cwd=tmp_path / "srv", variables=health)

    for volume in SERVICES["setup"]["volumes"]:
        (tmp_path / volume.split(":")[1].lstrip("/")).mkdir(parents=True)
    assert start("setup").wait() == 0
    assert start("setup").wait() == 0  # as on a second `up`
    server = start("server")
    server.wait_for("Waiting for clients: 0 of 6")
    assert_only_the_fleet_api_answers(network, tmp_path)
    clients = [start(name) for name in CLIENTS]

    assert [command.wait(240) for command in (*clients, server)] == [0] * 7
    assert all((tmp_path / f"{name}.healthy").exists() for name in ("server", *CLIENTS))
    (run,) = (tmp_path / "srv" / "runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["banned"] == [name for name in CLIENTS if "--malicious" in SERVICES[name]["command"]]
    assert len(summary["banned"]) == 2
    assert summary["recall"][1] >= 0.85  # the victim
    assert len(rounds_of(run)) == summary["rounds"] == 20
    assert "detection" not in summary  # a real server does not know who attacks
    assert (run / "report.html").exists()
