"""A deployed client. The server says how to train; data, model and attack are the site's own settings."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcouple.client.local import LocalClient
from fedcouple.config import Config, Data, Training
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import public
from fedcouple.tasks.classes import check_references
from fedcouple.tasks.loading import load_site, shared_task
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.task import Examples, Schema

Loader = Callable[[Schema], Examples]  # only the server's schema says which class is which


def _part(config: Config, index: int) -> Loader:
    parts = config.federation.clients
    if not 0 <= index < parts:
        raise FedcoupleError(
            f"There is no partition {index}: the data is split in {parts}, from 0 to {parts - 1}. "
            "For more, set federation.clients."
        )
    task = shared_task(config.data)
    rows = partition(task, config.data, parts, config.seed)[index]
    return lambda schema: public.relabelled(task, schema, config.data.name).take(rows)


def _own_files(data: Data) -> Loader:
    if data.path and not Path(data.path).exists():
        raise FedcoupleError(f"data.path: {data.path} does not exist.")
    return lambda schema: load_site(data, schema)


def site_app(
    config: Config, index: int, part: int | None, malicious: bool, say: Callable[[str], None]
) -> ClientApp:
    """Trains on partition `part`; else on the site's own data; else on partition `index` of a public set."""
    if part is None and config.data.path is None and config.data.name in public.NAMES:
        part = index
    load = _own_files(config.data) if part is None else _part(config, part)
    source = config.data.path or config.data.name
    say(f"Data: {source}" + ("" if part is None else f", partition {part} of {config.federation.clients}"))
    if malicious:
        say(f"Malicious: {config.attack.name} from round {config.attack.start}")

    @lru_cache(maxsize=1)
    def client_for(schema: Schema) -> LocalClient:
        names_classes = malicious and schema.task != "regression"
        for reference in (*config.attack.source, *config.attack.target) if names_classes else ():
            schema.class_index(reference)  # fail now, not in the round that the attack starts
        check_references(config, schema, malicious)
        return LocalClient(config, schema, load(schema), index, malicious, deployed=True)

    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        instruction = message.content.config_records["config"]
        training = Training.model_validate_json(str(instruction["training"]))
        client = client_for(Schema.from_json(str(instruction["schema"])))
        reply = client.reply(message, training)
        say(f"Round {instruction['server-round']!s}: trained on {len(client.examples):,} examples")
        return reply

    return app
