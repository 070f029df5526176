"""The legacy adapter under Flower's own legacy server loop."""

import numpy as np
import pytest
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies.legacy import CouplingFilter
from tests.report.federation import CLIENTS, FLIPPERS, LABELS, START, blank_model, predictions, trained


class Digits(NumPyClient):
    def __init__(self, seat):
        self.seat = seat

    def fit(self, parameters, config):
        flips = self.seat < len(FLIPPERS) and config["round"] >= START
        model = trained(dict(enumerate(parameters)), self.seat, config["round"], flips)
        return list(model.values()), 100 + self.seat, {"loss": float(self.seat), "device": "cpu"}

    def evaluate(self, parameters, config):
        accuracy = float(np.mean(predictions(dict(enumerate(parameters))) == LABELS))
        return 1 - accuracy, 100 + self.seat, {"accuracy": accuracy}


class Broken(Digits):
    def fit(self, parameters, config):
        return [array * np.nan for array in parameters], 100, {}

    def evaluate(self, parameters, config):
        return float("nan"), 100, {"accuracy": 0.0}


class Crashing(Digits):
    def fit(self, parameters, config):
        raise RuntimeError("out of memory")


class Local(ClientProxy):
    get_properties = get_parameters = reconnect = None

    def __init__(self, client):
        super().__init__(f"client-{client.seat}")
        self.client = client.to_client()

    def fit(self, ins, timeout, group_id):
        return self.client.fit(ins)

    def evaluate(self, ins, timeout, group_id):
        return self.client.evaluate(ins)


def averaged(key):
    return lambda reports: {key: np.average([m[key] for _, m in reports], weights=[n for n, _ in reports])}


def serve(kind, rounds, last=Digits, **options):
    manager = SimpleClientManager()
    for client in (*map(Digits, range(CLIENTS - 1)), last(CLIENTS - 1)):
        manager.register(Local(client))
    strategy = kind(
        initial_parameters=ndarrays_to_parameters(list(blank_model().values())),
        on_fit_config_fn=lambda number: {"round": number},
        fit_metrics_aggregation_fn=averaged("loss"),
        evaluate_metrics_aggregation_fn=averaged("accuracy"),
        **options,
    )
    server = Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(rounds, timeout=None)
    return strategy, history, parameters_to_ndarrays(server.parameters)


def test_honest_rounds_give_what_flowers_fedavg_gives():
    (_, ours, model), (_, stock, expected) = serve(CouplingFilter, 2), serve(FedAvg, 2)
    for array, reference in zip(model, expected, strict=True):
        np.testing.assert_allclose(array, reference, atol=1e-12)
    np.testing.assert_allclose(ours.losses_distributed, stock.losses_distributed)
    np.testing.assert_allclose(ours.metrics_distributed_fit["loss"], stock.metrics_distributed_fit["loss"])


def test_flippers_are_banned_and_the_run_can_be_audited(tmp_path):
    strategy, history, _ = serve(CouplingFilter, 24, run_folder=tmp_path, min_available_clients=CLIENTS)
    assert sorted(strategy.banned) == FLIPPERS
    assert not {verdict.client for verdict in strategy.verdicts} & set(FLIPPERS)
    assert sum(count for _, count in history.metrics_distributed_fit["updates-banned"]) == len(FLIPPERS)
    folder = RunFolder(tmp_path)
    assert audit(folder).clients == FLIPPERS
    assert [(line["round"], line["accuracy"]) for line in folder.rounds()] == history.metrics_distributed[
        "accuracy"
    ]
    strategy.finish()
    assert folder.summary()["banned"] == FLIPPERS
    strategy.lift_ban(FLIPPERS[0])
    assert sorted(strategy.banned) == FLIPPERS[1:]


def test_the_servers_own_accuracy_is_the_one_recorded(tmp_path):
    serve(CouplingFilter, 2, run_folder=tmp_path, evaluate_fn=lambda n, *_: (0.0, {"accuracy": n / 10}))
    assert [line["accuracy"] for line in RunFolder(tmp_path).rounds()] == [0.1, 0.2]


@pytest.mark.parametrize(("last", "reason"), [(Broken, "not all finite"), (Crashing, "no reply")])
def test_a_bad_client_costs_only_its_own_update(last, reason):
    strategy, history, model = serve(CouplingFilter, 1, last)
    (rejected,) = [verdict for verdict in strategy.verdicts if verdict.outcome.kept_out]
    assert (rejected.client, reason in rejected.reason) == (f"client-{CLIENTS - 1}", True)
    assert history.losses_distributed[0][1] < 0.3
    assert all(np.isfinite(array).all() for array in model)


def test_without_accept_failures_a_failure_keeps_the_model():
    _, _, model = serve(CouplingFilter, 1, Crashing, accept_failures=False)
    assert not any(array.any() for array in model)
