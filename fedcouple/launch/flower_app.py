"""A user's own Flower app, read from its folder as `flwr run` reads it."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path

from flwr.app.user_config import UserConfig
from flwr.cli.utils import validate_project_name
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict, get_metadata_from_config, get_project_config, parse_config_args
from flwr.serverapp import ServerApp
from flwr.supercore.object_ref import load_app

from fedcouple.errors import FedcoupleError

# Flower passes over whatever is not a pair, so a typing error would go unnoticed.
PAIRS = re.compile(r"""\s*(?:[^\s=]+=(?:'[^']*'|"[^"]*"|\S+)(?:\s+|$))*+""")


def parse_pairs(option: str, texts: Sequence[str]) -> UserConfig:
    """Flower's `KEY=VALUE ...`, or the path of one TOML file."""
    try:
        for text in texts:
            if not (text.endswith(".toml") or PAIRS.fullmatch(text)):
                raise ValueError(f"""{text!r} is not a list of pairs, as in 'rounds=3 name="a b"'.""")
        return parse_config_args(list(texts))
    except Exception as error:  # Flower raises those of click, of tomli and of files
        raise FedcoupleError(f"{option}: {error}") from error


class FlowerApp:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        try:
            project = get_project_config(self.folder)
            self.id, self.version = get_metadata_from_config(project)
            validate_project_name(project["project"]["name"], "Its name")
            app = project["tool"]["flwr"]["app"]
            self.components: dict[str, str] = {
                kind: app["components"][kind] for kind in ("serverapp", "clientapp")
            }
            self.defaults = flatten_dict(app.get("config"))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FedcoupleError(f"{folder} is not a Flower app: {error}") from error

    def run_config(self, changes: UserConfig) -> UserConfig:
        if unknown := sorted(changes.keys() - self.defaults.keys()):
            raise FedcoupleError(
                f"--run-config: {self.folder / 'pyproject.toml'} declares no {', '.join(unknown)}. "
                f"It has: {', '.join(self.defaults) or 'none'}."
            )
        return self.defaults | changes

    def server_app(self) -> ServerApp:
        return self._load("serverapp", ServerApp)

    def client_app(self) -> ClientApp:
        return self._load("clientapp", ClientApp)

    def _load[Component](self, component: str, kind: type[Component]) -> Component:
        reference = self.components[component]
        try:
            app = load_app(reference, FedcoupleError, self.folder)
        except FedcoupleError:
            raise
        except ModuleNotFoundError as error:
            raise FedcoupleError(
                f"Cannot load {reference}: {error}. Install the app's dependencies beside fedcouple."
            ) from error
        except Exception as error:
            traceback.print_exception(error)
            raise FedcoupleError(f"Cannot load {reference}: {type(error).__name__}: {error}") from error
        if not isinstance(app, kind):
            raise FedcoupleError(f"{reference} is a {type(app).__name__}, not a {kind.__name__}.")
        return app
