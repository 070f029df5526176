"""Prints compose.yaml for some numbers of clients, on the built-in task or on a Flower app.

Compose's replicas all share their mounts, so a client that sees only its own key must be its own service.
"""

import argparse
import json
import shlex
from pathlib import Path

HEAD = """\
# From `python3 write_compose.py {options} > compose.yaml`.
name: fedcouple-{clients}

x-node: &node
  image: fedcouple
  pull_policy: never
  user: ${{FEDCOUPLE_USER:-1000:1000}}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# A client starts only once the server is up, and gives up on one that has gone, so `up` always ends.
x-client: &client
  <<: *node
  depends_on:
    server: {{condition: service_healthy}}

services:
  # Makes the credentials on the first start. It is root because new volumes belong to root.
  setup:
    image: fedcouple
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: ["PACKAGES=${{FEDCOUPLE_PACKAGES:-}}"]
    user: "0:0"
    network_mode: none
    healthcheck: {{disable: true}}
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /credentials/server/credentials.json || fedcouple init /credentials --clients {clients} --host server
        chown -R ${{FEDCOUPLE_USER:-1000:1000}} /credentials
        chown ${{FEDCOUPLE_USER:-1000:1000}} /srv/runs
    volumes:
      - ./runs:/srv/runs
{mounts}

  server:
    <<: *node
    depends_on:
      setup: {{condition: service_completed_successfully}}
    command: >-
      server {work} --credentials /credentials/server --listen 0.0.0.0:9092
      {settings}
    volumes: ["server:/credentials/server:ro", "./runs:/srv/runs"{app}]
"""  # noqa: E501

CLIENT = """\
  {name}:
    <<: *client
    command: >-
      client {work} --credentials /credentials/{name} --server server:9092
      --patience ${{FEDCOUPLE_PATIENCE:-20}} {settings}
    volumes: ["{name}:/credentials/{name}:ro"{app}]
"""
TASK = "${FEDCOUPLE_DATA:-digits}"
TASK_SETTINGS = (
    "--set strategy.name=${FEDCOUPLE_STRATEGY:-coupling-filter} "
    "--set federation.rounds=${FEDCOUPLE_ROUNDS:-20}"
)
APP_SETTINGS = """--run-config '${FEDCOUPLE_RUN_CONFIG:-}'"""


def client_settings(index: int, clients: int, malicious: bool, app: Path | None) -> str:
    if app:
        return f"--node-config 'partition-id={index} num-partitions={clients}{' malicious=true' * malicious}'"
    return f"--partition {index}" + " --malicious --set attack.start=1" * malicious


def compose_file(honest: int, malicious: int, app: Path | None) -> str:
    clients = [f"client-{index}" for index in range(honest + malicious)]
    volumes = ["server", *clients]
    options = f"--honest {honest} --malicious {malicious}"
    common = {"work": TASK, "app": ""}
    if app:
        options += f" --app {shlex.quote(str(app))}"
        source = str(app.resolve()).replace("$", "$$")  # Compose would look for a variable
        mount = {"type": "bind", "source": source, "target": "/app", "read_only": True}
        common = {"work": "--app /app", "app": f", {json.dumps(mount, ensure_ascii=False)}"}
    mounts = "\n".join(f"      - {name}:/credentials/{name}" for name in volumes)
    settings = APP_SETTINGS if app else TASK_SETTINGS
    parts = [HEAD.format(options=options, clients=len(clients), mounts=mounts, settings=settings, **common)]
    for index, name in enumerate(clients):
        settings = client_settings(index, len(clients), index >= honest, app)
        parts.append(CLIENT.format(name=name, settings=settings, **common))
    return "\n".join([*parts, "volumes:", *(f"  {name}:" for name in volumes)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--honest", type=int, default=4)
    parser.add_argument(
        "--malicious", type=int, help="by default 2; with --app 0, and they get malicious=true"
    )
    parser.add_argument(
        "--app", type=Path, metavar="DIR", help="a Flower app to run in place of the built-in task"
    )
    given = parser.parse_args()
    malicious = (0 if given.app else 2) if given.malicious is None else given.malicious
    if given.honest < 1 or malicious < 0:
        parser.error("give at least 1 honest client, and 0 or more malicious ones")
    if given.app and not (given.app / "pyproject.toml").is_file():
        parser.error(f"{given.app} is not a Flower app: it has no pyproject.toml")
    print(compose_file(given.honest, malicious, given.app))
