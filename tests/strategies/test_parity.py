"""With nobody misbehaving, an app gets from the filter what it gets from Flower's strategy alone."""

from functools import partial

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedcouple.errors import FedcoupleError
from fedcouple.strategies import CouplingFilter, Outcome
from tests.support import (
    LocalGrid,
    arrays_in,
    model_in,
    nudged,
    record_of,
    reply_to,
    round_of,
    seat_of,
    small_model,
)

MODEL = small_model()
WEIGHTS = {name: array for name, array in MODEL.items() if not name.startswith("norm")}
MASK = np.triu(np.full((4, 4), -np.inf, np.float32), 1)


def numbered(model):
    return {str(position): array for position, array in enumerate(model.values())}


def typed(model, dtype, kind="f"):
    return {name: a.astype(dtype) if a.dtype.kind == kind else a for name, a in model.items()}


def unchanged(model, seat):
    return model


# The first model, and what a client does to the one that it has trained.
APPS = {
    "state dict": (MODEL, unchanged),
    "numbered": (numbered(MODEL), unchanged),
    "narrower replies": (typed(MODEL, np.float64), lambda model, seat: typed(model, np.float32)),
    "wider replies": (MODEL, lambda model, seat: typed(model, np.float64)),
    "mixed widths": (WEIGHTS, lambda model, seat: typed(model, np.float64 if seat < 3 else np.float32)),
    "float counter": (
        typed(MODEL, np.float64, "i"),
        lambda model, seat: model | {"norm.num_batches_tracked": np.array(9)},
    ),
    "infinite mask": (WEIGHTS | {"mask": MASK}, lambda model, seat: model | {"mask": MASK}),
    "lowest float as a mask": (
        WEIGHTS | {"mask": np.nan_to_num(MASK) / 2},
        lambda model, seat: model | {"mask": np.nan_to_num(MASK) / 2},
    ),
    "FedBN": (MODEL, lambda model, seat: {name: model[name] for name in WEIGHTS}),
    "numbered FedBN": (
        numbered(MODEL),
        lambda model, seat: numbered({n: a for n, a in model.items() if len(model) == 4 or n in "0178"}),
    ),
    "Opacus": (
        MODEL,
        lambda model, seat: {f"_module.{n.removeprefix('_module.')}": a for n, a in model.items()},
    ),
    "named to numbered": (MODEL, lambda model, seat: numbered(model)),
    "only the head": (MODEL, lambda model, seat: {n: a for n, a in model.items() if n.startswith("out")}),
    "an array more": (WEIGHTS, lambda model, seat: {"scale": np.full(3, 1 + seat / 100)} | model),
    "empty first model": ({}, unchanged),
}


def client(finish=unchanged):
    def answer(instruction):
        seat = seat_of(instruction)
        rng = np.random.default_rng([round_of(instruction), seat])
        metrics = {"train_loss": 1 + rng.random(), "recall": rng.random(3).tolist()}
        if instruction.metadata.message_type == "evaluate":
            return reply_to(instruction, None, 10**4 if seat == 0 else 10 + seat, metrics)
        model = model_in(instruction) or MODEL
        trained = nudged({name: a for name, a in model.items() if a.ndim}, rng)
        trained = {name: trained[name] if a.ndim else np.asarray(a + 1) for name, a in model.items()}
        return reply_to(instruction, finish(trained, seat), 100 + 10 * seat, metrics)

    return answer


def run(strategy, model, answer, rounds=3):
    grid = LocalGrid(answer)
    return strategy.start(grid, record_of(model), num_rounds=rounds), grid


def assert_same_result(ours, theirs):
    model, expected = arrays_in(ours.arrays), arrays_in(theirs.arrays)
    assert model.keys() == expected.keys()
    for name in model:
        np.testing.assert_allclose(model[name], expected[name], rtol=2e-5, atol=2e-5, err_msg=name)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert getattr(ours, kind).keys() == getattr(theirs, kind).keys()
        for number, metrics in getattr(theirs, kind).items():
            for name, value in metrics.items():
                assert getattr(ours, kind)[number][name] == pytest.approx(value)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("aggregator", [lambda: None, flower.FedAvg], ids=["alone", "wrapping"])
@pytest.mark.parametrize("app", APPS)
def test_each_shape_of_app_gets_fedavgs_result(app, aggregator):
    model, finish = APPS[app]
    strategy = CouplingFilter(aggregator=aggregator())
    assert_same_result(
        run(strategy, model, client(finish))[0], run(flower.FedAvg(), model, client(finish))[0]
    )
    assert strategy.last_round.evidence.norms == pytest.approx(0.1, abs=0.06)  # from the right arrays


STRATEGIES = {
    "FedAdam": partial(flower.FedAdam, eta=0.01),
    "FedYogi": flower.FedYogi,
    "FedAdagrad": partial(flower.FedAdagrad, eta=0.01),
    "FedAvgM": partial(flower.FedAvgM, server_momentum=0.9),
    "FedProx": partial(flower.FedProx, proximal_mu=0.1),
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": flower.FedTrimmedAvg,
    "QFedAvg": partial(flower.QFedAvg, client_learning_rate=0.1),
    "Krum": partial(flower.Krum, num_malicious_nodes=1),
    "MultiKrum": partial(flower.MultiKrum, num_malicious_nodes=1, num_nodes_to_select=4),
    "Bulyan": partial(flower.Bulyan, num_malicious_nodes=1),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_of_flowers_strategies_samples_instructs_and_aggregates_as_it_does_alone(name, monkeypatch):
    monkeypatch.setattr("random.sample", lambda nodes, count: nodes[::-1][:count])
    build = partial(STRATEGIES[name], fraction_train=0.8, fraction_evaluate=0.5)
    (ours, grid), (theirs, stock) = (
        run(s, WEIGHTS, client()) for s in (CouplingFilter(aggregator=build()), build())
    )
    assert_same_result(ours, theirs)
    sent = [[(seat_of(m), dict(m.content["config"])) for m in each.sent] for each in (grid, stock)]
    assert sent[0] == sent[1]


@pytest.mark.parametrize("app", ["FedBN", "Opacus", "only the head", "wider replies"])
@pytest.mark.parametrize("lone", [True, False], ids=["alone in it", "alone without it"])
def test_one_client_unlike_the_others_is_rejected(app, lone):
    model, finish = APPS[app]
    strategy = CouplingFilter()
    run(strategy, model, client(lambda m, seat: finish(m, seat) if (seat == 0) == lone else m), rounds=1)
    assert [v.client for v in strategy.verdicts if v.outcome is Outcome.REJECTED] == ["101"]


@pytest.mark.parametrize("value", [0.0, np.nan, 5.0])
def test_one_client_cannot_alter_a_mask(value):
    altered = MASK.copy()
    altered[(0, 0) if value == 5 else (0, 1)] = value
    answer = client(lambda model, seat: model | {"mask": MASK if seat else altered})
    result, _ = run(CouplingFilter(aggregator=flower.FedAvg()), WEIGHTS | {"mask": MASK}, answer)
    np.testing.assert_array_equal(result.arrays["mask"].numpy(), MASK)


def test_a_range_that_starts_out_infinite_may_differ_between_clients():
    answer = client(lambda model, seat: model | {"min_val": np.float32(0 if seat else -1)})
    strategy = CouplingFilter()
    run(strategy, WEIGHTS | {"min_val": np.float32("inf")}, answer)
    assert [verdict.outcome for verdict in strategy.verdicts] == [Outcome.ACCEPTED] * 10


def test_a_later_majority_cannot_take_arrays_out_of_the_model():
    strategy = CouplingFilter()
    run(strategy, MODEL, client(), rounds=1)
    result, _ = run(
        strategy, MODEL, client(lambda m, seat: m if seat > 6 else {"out.bias": m["out.bias"]}), 1
    )
    assert list(result.arrays) == list(MODEL)


def test_the_screen_starts_afresh_when_the_app_changes_its_model():
    strategy = CouplingFilter()
    run(strategy, MODEL, client())
    strategy.pipeline.screen.banned["101"] = "a flip"
    result, _ = run(strategy, small_model(classes=5), client())
    assert result.arrays["out.bias"].shape == (5,)
    assert [verdict.outcome for verdict in strategy.verdicts] == [Outcome.ACCEPTED] * 9


def without_counts(instruction):
    content = RecordDict({"arrays": instruction.content["arrays"], "metrics": MetricRecord({"size": 1})})
    return Message(content, reply_to=instruction)


@pytest.mark.parametrize(
    ("model", "answer", "cause"),
    [
        (MODEL, client(lambda m, seat: m | {"out.bias": np.ones(9)}), r"'out.bias' has shape \(9,\)"),
        (MODEL, without_counts, "number of examples is None"),
        (MODEL, reply_to, "0 array records"),
        ({"0": np.zeros(0, np.uint8)}, lambda i: reply_to(i, {"0": np.ones(seat_of(i), np.uint8)}), "trees"),
    ],
)
def test_a_fault_in_every_reply_is_raised_by_name(model, answer, cause):
    with pytest.raises(FedcoupleError, match=cause):
        run(CouplingFilter(), model, answer)


def test_once_training_works_one_round_of_faults_does_not_end_it():
    result, _ = run(CouplingFilter(), MODEL, lambda i: (reply_to if round_of(i) == 2 else client())(i))
    assert [metrics["updates-accepted"] for metrics in result.train_metrics_clientapp.values()] == [10, 0, 10]


def test_a_run_that_never_trained_says_so(caplog):
    run(CouplingFilter(), MODEL, lambda instruction: None)
    assert "the model is untrained" in caplog.text


class AddsDeltas(CouplingFilter):
    def configure_train(self, server_round, arrays, config, grid):
        self.model = arrays_in(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = super().aggregate_train(server_round, replies)
        return record_of({name: self.model[name] + a for name, a in arrays_in(mean).items()}), metrics


def as_delta(answer):
    def delta(instruction):
        reply, sent = answer(instruction), model_in(instruction)
        if "arrays" in reply.content:
            trained = arrays_in(reply.content["arrays"])
            reply.content["arrays"] = record_of({name: trained[name] - sent[name] for name in sent})
        return reply

    return delta


def test_deltas_are_refused_until_they_are_declared():
    with pytest.raises(FedcoupleError, match="clients_send='deltas'"):
        run(AddsDeltas(), WEIGHTS, as_delta(client()))


@pytest.mark.parametrize("aggregator", [lambda: None, flower.FedAvg], ids=["alone", "wrapping"])
def test_declared_deltas_get_the_verdicts_that_models_get(aggregator):
    answer = client(lambda model, seat: model if seat else model | {"out.weight": -model["out.weight"]})
    deltas, models = AddsDeltas(clients_send="deltas", aggregator=aggregator()), CouplingFilter()
    assert_same_result(run(deltas, MODEL, as_delta(answer), 2)[0], run(models, MODEL, answer, 2)[0])
    assert [v.outcome for v in deltas.verdicts] == [v.outcome for v in models.verdicts]
    assert deltas.verdicts[0].outcome is not Outcome.ACCEPTED


def test_a_model_that_shrinks_is_not_taken_for_deltas():
    answer = client(lambda model, seat: {name: array / 10 for name, array in model.items()})
    result, _ = run(CouplingFilter(), WEIGHTS, answer)
    assert np.abs(result.arrays["out.weight"].numpy()).max() < 0.01


@pytest.mark.parametrize("aggregator", [lambda: None, flower.FedAvg], ids=["alone", "wrapping"])
def test_a_metric_that_is_undefined_at_a_site_leaves_its_others_in(aggregator):
    def answer(instruction):
        scores = (
            {"accuracy": 0.1, "auc": np.nan} if seat_of(instruction) < 6 else {"accuracy": 0.9, "auc": 0.8}
        )
        return reply_to(instruction, MODEL, metrics=scores | {"recall": [scores["auc"], scores["accuracy"]]})

    result, _ = run(CouplingFilter(aggregator=aggregator()), MODEL, answer, rounds=1)
    for metrics in (result.train_metrics_clientapp[1], result.evaluate_metrics_clientapp[1]):
        assert [metrics["accuracy"], metrics["auc"], *metrics["recall"]] == pytest.approx(
            [0.42, 0.8, 0.8, 0.42]
        )


@pytest.mark.parametrize("aggregator", [lambda: None, flower.FedAdam], ids=["alone", "wrapping"])
def test_the_apps_metrics_functions_get_the_replies_as_sent(aggregator):
    sent, got = [], []

    def answer(instruction):
        seat = seat_of(instruction)
        sent.append(reply_to(instruction, WEIGHTS, 10**seat, {f"site-{seat}": np.nan}))
        return sent[-1]

    def collect(contents, key):
        got.extend(contents)
        return MetricRecord({"examples": sum(content["metrics"][key] for content in contents)})

    functions = {"train_metrics_aggr_fn": collect, "evaluate_metrics_aggr_fn": collect}
    result, _ = run(CouplingFilter(aggregator=aggregator(), **functions), WEIGHTS, answer, rounds=1)
    assert sorted(map(id, got)) == sorted(id(reply.content) for reply in sent)
    assert result.train_metrics_clientapp[1]["examples"] == 1_111_111_111


def test_one_client_cannot_end_the_run_through_the_apps_metrics_function():
    def total(contents, key):
        return MetricRecord({"total": sum(content["metrics"]["count"] for content in contents)})

    def answer(instruction):
        return reply_to(instruction, MODEL, metrics={"count": 1} if seat_of(instruction) else {})

    result, _ = run(CouplingFilter(train_metrics_aggr_fn=total), MODEL, answer, rounds=1)
    assert result.train_metrics_clientapp[1]["total"] == 9


def test_it_waits_for_min_train_nodes_and_the_banned_do_not_count_twice(monkeypatch):
    grid = LocalGrid(client(), nodes=5)
    monkeypatch.setattr("time.sleep", lambda seconds: grid.node_ids.append(grid.node_ids[-1] + 1))
    strategy = CouplingFilter(min_train_nodes=8, fraction_evaluate=0.0)
    strategy.pipeline.screen.banned.update({"101": "a flip", "102": "a flip", "103": "a flip"})
    strategy.start(grid, record_of(MODEL), num_rounds=1)
    assert sorted(map(seat_of, grid.sent)) == [3, 4, 5, 6, 7]


def test_an_app_that_only_evaluates_trains_nobody():
    ours, theirs = (
        run(kind(fraction_train=0.0), MODEL, client()) for kind in (CouplingFilter, flower.FedAvg)
    )
    assert len(ours[1].sent) == len(theirs[1].sent) == 30
