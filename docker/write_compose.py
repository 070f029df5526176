"""Prints compose.yaml for some numbers of clients.

Compose's replicas all share their mounts, so a client that sees only its own key must be its own service.
"""

import argparse

HEAD = """\
# From `python3 write_compose.py --honest {honest} --malicious {malicious} > compose.yaml`.
name: fedcouple-{clients}

x-node: &node
  image: fedcouple
  pull_policy: never
  user: ${{FEDCOUPLE_USER:-1000:1000}}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    setup: {{condition: service_completed_successfully}}

services:
  # Makes the credentials on the first start. It is root because new volumes belong to root.
  setup:
    image: fedcouple
    pull_policy: build
    build: {{context: .., dockerfile: docker/Dockerfile}}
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
    command: >-
      server ${{FEDCOUPLE_DATA:-digits}} --credentials /credentials/server --listen 0.0.0.0:9092
      --set strategy.name=${{FEDCOUPLE_STRATEGY:-coupling-filter}} --set federation.rounds=${{FEDCOUPLE_ROUNDS:-20}}
    volumes: ["server:/credentials/server:ro", "./runs:/srv/runs"]
"""  # noqa: E501

CLIENT = """\
  {name}:
    <<: *node
    command: >-
      client ${{FEDCOUPLE_DATA:-digits}} --credentials /credentials/{name} --server server:9092
      --partition {index}{attack}
    volumes: ["{name}:/credentials/{name}:ro"]
"""
ATTACK = " --malicious --set attack.start=1"


def compose_file(honest: int, malicious: int) -> str:
    clients = [f"client-{index}" for index in range(honest + malicious)]
    volumes = ["server", *clients]
    mounts = "\n".join(f"      - {name}:/credentials/{name}" for name in volumes)
    parts = [HEAD.format(honest=honest, malicious=malicious, clients=len(clients), mounts=mounts)]
    for index, name in enumerate(clients):
        parts.append(CLIENT.format(name=name, index=index, attack=ATTACK if index >= honest else ""))
    return "\n".join([*parts, "volumes:", *(f"  {name}:" for name in volumes)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--honest", type=int, default=4)
    parser.add_argument("--malicious", type=int, default=2)
    counts = parser.parse_args()
    if counts.honest < 1 or counts.malicious < 0:
        parser.error("give at least 1 honest client, and 0 or more malicious ones")
    print(compose_file(counts.honest, counts.malicious))
