"""Run on a client's host: which of some requests and ports the server answers. Paths go out unchanged."""

import http.client
import json
import socket
import ssl
import sys
from pathlib import Path


def status(plan, method, path):
    trust = ssl.create_default_context(cafile=plan["authority"])
    connection = http.client.HTTPSConnection(plan["host"], plan["port"], context=trust, timeout=30)
    connection.request(method, path, body=b"", headers=plan["headers"])
    code = connection.getresponse().status
    connection.close()
    return code


def is_open(host, port):
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    statuses = {f"{method} {path}": status(plan, method, path) for method, path in plan["requests"]}
    ports = [port for port in plan["ports"] if is_open(plan["host"], port)]
    print(json.dumps({"statuses": statuses, "ports": ports}))
