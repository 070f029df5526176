"""Another user of the host, who knows the ports and processes of a run that the test has started.

Prints what each of Ray's calls answers on each port, and which of the run's secrets it could read.
"""

import contextlib
import encodings.idna  # noqa: F401  (Python's own files may be closed to this user later)
import http.client
import importlib
import json
import os
import sys

import grpc

NOBODY = 65534
SERVICES = ("gcs_service", "node_manager", "core_worker", "autoscaler")


def calls():
    yield "/ray.rpc.ObjectManagerService/Push"  # Ray ships no description of this one
    for name in SERVICES:
        services = importlib.import_module(f"ray.core.generated.{name}_pb2").DESCRIPTOR.services_by_name
        for service in services.values():
            yield from (f"/{service.full_name}/{method.name}" for method in service.methods)


def answers(port, methods, token=None):
    """gRPC's status by method, for the methods that the port serves; or else HTTP's."""
    headers, found = [("authorization", f"Bearer {token}")] if token else [], {}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for method in methods:
            try:
                channel.unary_unary(method)(b"", metadata=headers, timeout=30)
                found[method] = "OK"
            except grpc.RpcError as error:
                found[method] = error.code().name
    if set(found.values()) != {"UNAVAILABLE"}:
        return {method: status for method, status in found.items() if status != "UNIMPLEMENTED"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", path := "/get_or_create_runtime_env", b"", dict(headers))
        return {path: connection.getresponse().status}


if __name__ == "__main__":
    ports, secrets = json.loads(sys.argv[1])
    methods = list(calls())
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    found = [answer for port in ports for answer in answers(port, methods).items()]
    readable = [path for path in secrets if os.getuid() == NOBODY and os.access(path, os.R_OK)]
    print(json.dumps([found, readable]))
