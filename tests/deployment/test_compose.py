"""docker/compose.yaml's own commands, with a network namespace in the place of each container."""

import json
import re
import shlex
import shutil
import signal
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
from tests.deployment.harness import rounds_of, wait_until

DOCKER = Path(__file__).parents[2] / "docker"
COMPOSE_TEXT = (DOCKER / "compose.yaml").read_text()
NOBODY = 65534


def services_of(text, **variables):
    filled = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda found: variables.get(found[1], found[2]), text)
    return yaml.safe_load(filled)["services"]


SERVICES = services_of(COMPOSE_TEXT)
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


def listeners(network, host):
    """Every socket that a process on the host could connect to."""
    sockets = subprocess.check_output(
        [*network.on(host), "ss", "-Hln", "--tcp", "--udp", "--unix"], text=True
    )
    return [row.split()[4] for row in sockets.splitlines()]


def assert_only_the_fleet_api_answers(network, folder):
    credentials = ClientCredentials(folder / "credentials" / "client-0")
    allowed = {("POST", f"/v1/fleet/{route}") for route in ENDPOINTS}
    forbidden = [route for route in PROTOBUF_REQUEST_TYPES if route not in allowed]
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task"} <= {path for _, path in forbidden}
    forbidden += [("GET", path) for path in ("/", "/health", "/docs", "/openapi.json")]
    for route in ("control/list-runs", "runtime/acquire-task"):
        forbidden += [("POST", spelling.format(route)) for spelling in ODD_SPELLINGS]

    def answers(place, **plan):
        plan |= {"port": 9092, "authority": credentials.authority.read_text()}
        plan["requests"] = [("POST", "/v1/fleet/get-run"), *forbidden]
        (folder / "plan.json").write_text(json.dumps(plan))
        probe = [sys.executable, "-P", Path(__file__).with_name("probe.py"), folder / "plan.json"]
        found = json.loads(subprocess.check_output([*network.on(place), *probe]))
        return {request: code for request, code in found.items() if code != 404}

    assert listeners(network, "server") == ["0.0.0.0:9092"]
    site = answers("client-0", host="server", user=0, headers=signed_headers(credentials))
    assert site == {"POST /v1/fleet/get-run": 200}
    assert answers("server", host="127.0.0.1", user=NOBODY, headers={}) == {"POST /v1/fleet/get-run": 401}


def starter(services, network, commands, folder):
    def start(name):
        service = services[name]
        words = [*service["entrypoint"], *service["command"]] if name == "setup" else None
        words = words or ["fedcouple", *shlex.split(service["command"])]
        words = [re.sub(r"(?<!\S)/(credentials|srv)\b", rf"{folder}/\1", word) for word in words]
        binds = {
            volume["target"]: volume["source"] for volume in service["volumes"] if isinstance(volume, dict)
        }
        words = [binds.get(word, word) for word in words]
        health = {"FEDCOUPLE_HEALTH_FILE": str(folder / f"{name}.healthy")}
        return commands.start(*network.on(name), *words, cwd=folder / "srv", variables=health)

    for volume in services["setup"]["volumes"]:
        (folder / volume.split(":")[1].lstrip("/")).mkdir(parents=True)
    return start


@pytest.mark.flower
def test_an_apps_clients_listen_on_nothing_and_end_when_its_server_fails(network, commands, tmp_path):
    text = write_compose("--app", Path(__file__).with_name("app"), "--honest", "1")
    start = starter(services_of(text, FEDCOUPLE_PATIENCE="2"), network, commands, tmp_path)
    assert start("setup").wait() == 0
    server = start("server")
    wait_until((tmp_path / "server.healthy").exists)
    client = start("client-0")
    server.wait_for("client-0 is connected")
    assert listeners(network, "client-0") == []
    server.end(signal.SIGKILL)
    assert client.wait() == 1
    assert "has been away for 2 s" in client.output


@pytest.mark.flower
def test_the_demo_bans_the_attackers_and_nobody_else(network, commands, tmp_path):
    start = starter(SERVICES, network, commands, tmp_path)
    assert start("setup").wait() == 0
    assert start("setup").wait() == 0  # as on a second `up`
    server = start("server")
    server.wait_for("Waiting for clients: 0 of 6")
    assert_only_the_fleet_api_answers(network, tmp_path)
    clients = [start(name) for name in CLIENTS]

    assert [command.wait(480) for command in (*clients, server)] == [0] * 7
    assert all((tmp_path / f"{name}.healthy").exists() for name in ("server", *CLIENTS))
    (run,) = (tmp_path / "srv" / "runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["banned"] == [name for name in CLIENTS if "--malicious" in SERVICES[name]["command"]]
    assert len(summary["banned"]) == 2
    assert summary["recall"][1] >= 0.85  # the victim
    assert len(rounds_of(run)) == summary["rounds"] == 20
    assert "detection" not in summary  # a real server does not know who attacks
    assert (run / "report.html").exists()
