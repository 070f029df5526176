"""Run on a host, as the plan's user: which of some requests and ports the server answers."""

import encodings.idna  # noqa: F401  the plan's user may be unable to read Python's own files
import http.client
import json
import os
import ssl
import sys
from pathlib import Path


def status(plan, method, path):
    trust = ssl.create_default_context(cadata=plan["authority"])
    connection = http.client.HTTPSConnection(plan["host"], plan["port"], context=trust, timeout=30)
    connection.request(method, path, body=b"", headers=plan["headers"])
    code = connection.getresponse().status
    connection.close()
    return code


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    os.setuid(plan["user"])
    print(json.dumps({f"{method} {path}": status(plan, method, path) for method, path in plan["requests"]}))
