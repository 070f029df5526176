"""A Flower app bundle with no code of its own: it points at what is installed."""

import hashlib
from collections.abc import Mapping

import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.proto.fab_pb2 import Fab

from fedcouple import __version__
from fedcouple.launch.presence import BUILT_IN


def bundle(
    components: Mapping[str, str],
    run_config: Mapping[str, object],
    app_id: str = BUILT_IN,
    version: str = __version__,
) -> Fab:
    publisher, _, name = app_id.partition("/")
    project = {
        "project": {"name": name, "version": version},
        "tool": {"flwr": {"app": {"publisher": publisher, "components": components, "config": run_config}}},
    }
    content, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})
    return Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
