"""The legacy adapter under Flower's own legacy server loop."""

import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, Server, SimpleClientManager
from flwr.server import strategy as flower
from flwr.server.client_proxy import ClientProxy
from flwr.server.server import fit_clients
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedcouple.errors import FedcoupleError
from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import DPFedAvg
from fedcouple.strategies.legacy import CouplingFilter
from tests.report.federation import CLIENTS, FLIPPERS, LABELS, START, blank_model, predictions, trained
from tests.support import LocalGrid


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


def fit_config(number):
    return {"round": number}


def behind_filter(kind, **own):
    return lambda **options: CouplingFilter(aggregator=kind(**options), **own)


def serve(kind, rounds, last=Digits, manager=SimpleClientManager, **options):
    manager = manager()
    for client in (*map(Digits, range(CLIENTS - 1)), last(CLIENTS - 1)):
        manager.register(Local(client))
    usual = {
        "initial_parameters": ndarrays_to_parameters(list(blank_model().values())),
        "on_fit_config_fn": fit_config,
        "fit_metrics_aggregation_fn": averaged("loss"),
        "evaluate_metrics_aggregation_fn": averaged("accuracy"),
    }
    strategy = kind(**usual | options)
    server = Server(client_manager=manager, strategy=strategy)
    server.set_max_workers(1)  # so that no run depends on how threads interleave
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


class Large(Digits):
    def evaluate(self, parameters, config):
        return 0.9, 10**5, {"accuracy": 0.1}


STRATEGIES = {
    "FedAdam": flower.FedAdam,
    "FedYogi": flower.FedYogi,
    "FedAdagrad": flower.FedAdagrad,
    "FedAvgM": partial(flower.FedAvgM, server_momentum=0.5),
    "FedProx": partial(flower.FedProx, proximal_mu=0.1),
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": flower.FedTrimmedAvg,
    "FaultTolerantFedAvg": flower.FaultTolerantFedAvg,
    "QFedAvg": partial(flower.QFedAvg, evaluate_fn=lambda *_: (1.0, {})),
    "Bulyan": partial(flower.Bulyan, num_malicious_clients=1, to_keep=0),
    "Krum": partial(flower.Krum, num_malicious_clients=1, num_clients_to_keep=3),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_of_flowers_strategies_gives_what_it_gives_alone(name, monkeypatch):
    def in_order(*arguments, **named):  # Bulyan's ties go to the earlier reply
        results, failures = fit_clients(*arguments, **named)
        assert not failures
        return sorted(results, key=lambda result: result[0].cid), failures

    monkeypatch.setattr("flwr.server.server.fit_clients", in_order)
    kind = STRATEGIES[name]
    (_, ours, model), (_, stock, expected) = serve(behind_filter(kind), 2, Large), serve(kind, 2, Large)
    for array, reference in zip(model, expected, strict=True):
        np.testing.assert_allclose(array, reference, atol=1e-9)
    np.testing.assert_allclose(ours.losses_distributed, stock.losses_distributed)
    np.testing.assert_allclose(ours.metrics_distributed["accuracy"], stock.metrics_distributed["accuracy"])
    assert (
        ours.metrics_distributed["bounded-accuracy"][1][1] > 0.3 > ours.metrics_distributed["accuracy"][1][1]
    )


def test_flippers_are_banned_in_front_of_another_strategy_that_waits_for_everyone():
    kind = partial(flower.FedAvgM, min_available_clients=CLIENTS, min_fit_clients=CLIENTS)
    strategy, _, _ = serve(behind_filter(kind), 24)
    assert sorted(strategy.banned) == FLIPPERS
    assert len(strategy.verdicts) == CLIENTS - len(FLIPPERS)


def test_androids_raw_floats_are_screened():
    strategy, manager = CouplingFilter(aggregator=flower.FedAvgAndroid()), SimpleClientManager()
    for seat in range(3):
        manager.register(Local(Digits(seat)))
    write = lambda value: strategy.aggregator.ndarrays_to_parameters([np.full(4, value, np.float32)])  # noqa: E731
    strategy.configure_fit(1, write(1), manager)
    results = [
        (proxy, FitRes(Status(Code.OK, ""), write(value), 1, {}))
        for proxy, value in zip(manager.all().values(), (2, 3, np.nan), strict=True)
    ]
    assert strategy.aggregate_fit(1, results, [])[0] == write(2.5)


@pytest.mark.parametrize("kind", [CouplingFilter, behind_filter(FedAvg)], ids=["alone", "wrapping"])
def test_the_apps_own_client_manager_samples_with_and_without_bans(kind):
    class Choosy(SimpleClientManager):
        def sample(self, num_clients, min_num_clients=None, criterion=None):
            return list(self.clients.values())[:4]

    def with_ban(**options):
        (strategy := kind(**options)).pipeline.screen.banned["client-0"] = "a flip"
        return strategy

    for build, first in ((kind, 0), (with_ban, 1)):
        strategy, _, _ = serve(build, 1, manager=Choosy)
        assert [verdict.client for verdict in strategy.verdicts] == [f"client-{n}" for n in range(first, 4)]


class Peculiar(Digits):
    def fit(self, parameters, config):
        return super().fit(parameters, config)[0], 10**6, {"site": "north"}

    def evaluate(self, parameters, config):
        return float("nan"), 100, {"accuracy": 0.5}


@pytest.mark.parametrize("kind", [CouplingFilter, behind_filter(FedAvg)], ids=["alone", "wrapping"])
def test_the_apps_metrics_functions_get_the_replies_as_sent(kind):
    got = []
    functions = dict.fromkeys(
        ("fit_metrics_aggregation_fn", "evaluate_metrics_aggregation_fn"),
        lambda reports: got.extend(reports) or {},
    )
    _, history, _ = serve(kind, 1, Peculiar, **functions)
    assert len(got) == 2 * CLIENTS and (10**6, {"site": "north"}) in got and (100, {"accuracy": 0.5}) in got
    assert history.losses_distributed[0][1] < 0.3


def test_a_server_optimiser_resumes_from_the_recorded_model(tmp_path):
    build = behind_filter(partial(flower.FedAdam, eta=1e-9), run_folder=tmp_path)
    _, _, reached = serve(CouplingFilter, 2, run_folder=tmp_path)
    _, _, model = serve(build, 1)
    np.testing.assert_allclose(model[0], reached[0], atol=1e-6)
    assert [line["round"] for line in RunFolder(tmp_path).rounds()] == [1, 2, 3]


def test_it_can_be_pickled_and_keeps_an_epsilon_with_our_own_noise():
    functions = {"fit_metrics_aggregation_fn": None, "evaluate_metrics_aggregation_fn": None}
    strategy, _, _ = serve(CouplingFilter, 1, aggregator=DPFedAvg(1.0, 0.1), **functions)
    assert pickle.loads(pickle.dumps(strategy)).last_round.privacy.epsilon > 0


def test_flowers_privacy_is_refused_inside_and_around_the_filter():
    def private(inner):
        return flower.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 0.1, CLIENTS)

    with pytest.raises(FedcoupleError, match="differential privacy"):
        CouplingFilter(aggregator=private(FedAvg()))
    with pytest.raises(FedcoupleError, match="differential privacy"):
        serve(lambda **options: private(CouplingFilter(**options)), 1)


def test_secure_aggregation_is_refused_before_anybody_trains():
    strategy, grid = CouplingFilter(initial_parameters=ndarrays_to_parameters([np.ones(3)])), LocalGrid()
    grid.set_run(SimpleNamespace(run_id=1))
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), strategy=strategy)
    with pytest.raises(FedcoupleError, match="secure aggregation"):
        DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))(grid, context)
    assert not grid.sent


def test_a_model_in_another_format_is_refused_by_name():
    with pytest.raises(FedcoupleError, match="not made of NumPy arrays"):
        serve(CouplingFilter, 1, initial_parameters=Parameters([b'{"trees": []}'], ""))
