import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib import format as npy

from fedcouple.defence.layout import Layout
from fedcouple.strategies import DefendedStrategy, Outcome
from tests.support import (
    FIRST_NODE,
    LocalGrid,
    assert_same_model,
    flattened,
    honest,
    model_in,
    play_round,
    record_of,
    reply_to,
    seat_of,
    small_model,
)

MODEL, CULPRIT = small_model(), str(FIRST_NODE)


def edited(edit):
    def answer(instruction):
        reply = honest(instruction)
        edit(reply.content)
        return reply

    return answer


def with_array(name, values):
    return edited(lambda content: content["arrays"].update({name: Array(np.asarray(values))}))


def with_bytes(data, stype="numpy.ndarray"):
    return edited(lambda content: content["arrays"].update({"out.bias": Array("float32", (4,), stype, data)}))


def with_metric(name, value):
    return edited(lambda content: content["metrics"].update({name: value}))


def saved(values, **options):
    buffer = io.BytesIO()
    npy.write_array(buffer, values, **options)
    return buffer.getvalue()


def header(shape):
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def only_first(answer):
    return lambda instruction: (honest if seat_of(instruction) else answer)(instruction)


BIAS = MODEL["out.bias"]
BAD_ANYWHERE = {
    "error": (lambda instruction: Message(Error(2, "boom\n\x1b[2J"), reply_to=instruction), "error 2: boom"),
    "silence": (lambda instruction: None, "no reply"),
    "no metrics": (edited(lambda content: content.pop("metrics")), "0 metric records"),
    "two metrics": (edited(lambda content: content.update(more=MetricRecord({"a": 1}))), "2 metric records"),
    "no count": (edited(lambda content: content["metrics"].pop("num-examples")), "number of examples"),
    **{
        f"count {count}": (with_metric("num-examples", count), "number of examples")
        for count in (0, -5, float("nan"), float("inf"), [100])
    },
}
BAD_IN_TRAINING = BAD_ANYWHERE | {
    "nan": (with_array("out.bias", BIAS * np.float32("nan")), "not all finite"),
    "infinite": (with_array("out.bias", BIAS * np.float32("inf")), "not all finite"),
    "absurd": (with_array("out.bias", BIAS * 1e12), "absurdly large"),
    "overflowing": (with_array("out.bias", np.full_like(BIAS, 3e38)), "absurdly large"),
    "absurd counter": (with_array("norm.num_batches_tracked", -(2**63)), "absurd values"),
    "wrong shape": (with_array("out.bias", BIAS[:3]), "has shape"),
    "broadcastable": (with_array("out.weight", MODEL["out.weight"][:1]), "has shape"),
    "transposed": (with_array("out.weight", MODEL["out.weight"].T), "has shape"),
    "missing key": (edited(lambda content: content["arrays"].pop("out.bias")), "'out.bias' is missing"),
    "extra key": (with_array("more", BIAS), "unexpected array 'more'"),
    "wider dtype": (with_array("out.bias", BIAS.astype(np.float64)), "has dtype"),
    "integers": (with_array("out.bias", BIAS.astype(np.int32)), "has dtype"),
    "objects": (with_bytes(saved(BIAS.astype(object), allow_pickle=True)), "has dtype"),
    "garbage": (with_bytes(b"not an array"), "cannot be decoded"),
    "other format": (with_bytes(saved(BIAS), "torch.Tensor"), "cannot be decoded"),
    "cut short": (with_bytes(saved(BIAS)[:-1]), "15 bytes, not 16"),
    "terabytes": (with_bytes(header((10**13,)) + BIAS.tobytes()), "has shape"),
    "no arrays": (edited(lambda content: content.pop("arrays")), "0 array records"),
    "two arrays": (edited(lambda content: content.update(more=record_of(MODEL))), "2 array records"),
    "negative variance": (with_array("norm.running_var", -MODEL["norm.running_var"]), "is negative"),
}
BAD_IN_EVALUATION = BAD_ANYWHERE | {
    "no loss": (edited(lambda content: content["metrics"].pop("loss")), "its metrics"),
    **{
        f"loss {loss}": (with_metric("loss", loss), "its metrics")
        for loss in (float("nan"), float("inf"), 1e308, [0.5, 0.5])
    },
}


def rejected(verdicts):
    return [(verdict.client, verdict.reason) for verdict in verdicts if verdict.outcome is Outcome.REJECTED]


def evaluate(strategy, answer):
    grid = LocalGrid(answer)
    instructions = strategy.configure_evaluate(1, record_of(MODEL), ConfigRecord(), grid)
    return strategy.aggregate_evaluate(1, grid.send_and_receive(instructions))


def test_a_bad_reply_is_rejected_and_the_round_goes_on_as_without_it(every):
    expected, _ = play_round(every(seed=0), MODEL, only_first(lambda instruction: None), nodes=7)
    assert Layout(MODEL).describes(expected)
    for fault, (answer, reason) in BAD_IN_TRAINING.items():
        strategy = every(seed=0)
        model, _ = play_round(strategy, MODEL, only_first(answer), nodes=7)
        found = [(who, reason in why, why.isprintable()) for who, why in rejected(strategy.verdicts)]
        assert found == [(CULPRIT, True, True)], fault
        assert_same_model(model, expected)


def test_a_round_with_nothing_usable_keeps_the_model(every, storage):
    strategy, answers = every(), [answer for answer, _ in BAD_IN_TRAINING.values()]
    model, metrics = play_round(strategy, MODEL, lambda i: answers[seat_of(i)](i), nodes=len(answers))
    assert (model, metrics["updates-rejected"]) == (None, len(answers))
    assert_same_model(strategy.model, MODEL)


@pytest.mark.parametrize("fault", BAD_IN_EVALUATION)
def test_a_bad_evaluation_is_left_out_of_the_average(named, fault):
    answer, reason = BAD_IN_EVALUATION[fault]
    strategy = named(fraction_evaluate=1.0)
    expected = evaluate(strategy, only_first(lambda instruction: None))
    assert evaluate(strategy, only_first(answer))["loss"] == pytest.approx(expected["loss"])
    [(client, given_reason)] = rejected(strategy.evaluation_rejections)
    assert client == CULPRIT and reason in given_reason


def test_no_usable_evaluation_gives_no_metrics(named):
    assert evaluate(named(fraction_evaluate=1.0), with_metric("num-examples", 0)) is None


def test_a_second_reply_is_rejected(named):
    strategy = named(seed=0)
    model, _ = play_round(strategy, MODEL, tamper=lambda replies: [*replies, replies[0]])
    assert [reason for _, reason in rejected(strategy.verdicts)] == ["a second reply in one round"]
    assert_same_model(model, play_round(named(seed=0), MODEL)[0])


def test_a_reply_from_a_client_that_was_not_asked_is_rejected(named):
    stranger = reply_to(Message(RecordDict(), 999, "train"), MODEL)
    strategy = named()
    play_round(strategy, MODEL, tamper=lambda replies: [stranger, *replies])
    assert rejected(strategy.verdicts) == [("999", "was not asked in this round")]


def reorder(content):
    content["arrays"] = ArrayRecord(dict(reversed(list(content["arrays"].items()))))


def store_otherwise(content):
    for name, array in list(content["arrays"].items()):
        swapped = array.numpy().astype(array.numpy().dtype.newbyteorder(">"), order="F")
        content["arrays"][name] = Array(array.dtype, array.shape, array.stype, saved(swapped, version=(2, 0)))


@pytest.mark.parametrize(
    "answer",
    [edited(reorder), edited(store_otherwise), with_metric("more", [1.0]), with_metric("loss", float("nan"))],
    ids=["reordered keys", "byte and axis order", "extra metric", "NaN training loss"],
)
def test_a_harmless_difference_changes_nothing(named, answer):
    strategy = named(seed=0)
    model, metrics = play_round(strategy, MODEL, only_first(answer))
    assert not rejected(strategy.verdicts)
    assert np.isfinite(list(metrics.values())).all()
    assert_same_model(model, play_round(named(seed=0), MODEL)[0])


def test_an_extra_metric_does_not_spoil_an_evaluation(named):
    strategy = named(fraction_evaluate=1.0)
    assert evaluate(strategy, only_first(with_metric("more", 1.0))) == evaluate(strategy, honest)


def test_a_zero_update_is_not_rejected(every):
    strategy = every(seed=0)
    model, _ = play_round(strategy, MODEL, only_first(lambda asked: reply_to(asked, model_in(asked))))
    assert not rejected(strategy.verdicts)
    assert np.isfinite(flattened(model)).all()


@pytest.mark.parametrize("claim", [10**9, 1e308, 10**400], ids=["large", "largest float", "beyond floats"])
def test_an_inflated_count_buys_bounded_weight(every, claim):
    strategy, modest = every(seed=0), every(seed=0)
    model, _ = play_round(strategy, MODEL, only_first(with_metric("num-examples", claim)))
    assert_same_model(model, play_round(modest, MODEL, only_first(with_metric("num-examples", 500)))[0])


def test_an_inflated_count_changes_no_figure_and_gets_a_bounded_one_beside_it():
    def answer(instruction):
        count, loss = (100, 0.0) if seat_of(instruction) else (99_100, 1.0)
        return reply_to(instruction, MODEL, count, {"loss": loss})

    strategy = DefendedStrategy()
    for metrics in (play_round(strategy, MODEL, answer)[1], evaluate(strategy, answer)):
        assert (metrics["loss"], metrics["bounded-loss"]) == pytest.approx((0.991, 5 / 14))
    assert strategy.verdicts[0].outcome is Outcome.DOWN_WEIGHTED
    assert strategy.verdicts[0].weight == pytest.approx(5 / 14)


@given(st.integers(0, len(saved(BIAS))), st.integers(0, 8), st.binary(max_size=8))
def test_damaged_bytes_are_rejected_or_read_as_numpy_reads_them(at, removed, inserted):
    data = saved(BIAS)[:at] + inserted + saved(BIAS)[at + removed :]
    strategy, answer = DefendedStrategy(), with_bytes(data)
    model, _ = play_round(strategy, MODEL, lambda i: None if seat_of(i) else answer(i), nodes=2)
    if model is not None:
        np.testing.assert_allclose(model["out.bias"], np.load(io.BytesIO(data)), rtol=1e-5, atol=1e-6)


def rename(content):
    content["weights"], content["scores"] = content.pop("arrays"), content.pop("metrics")


def test_no_reply_can_end_the_round_of_somebody_elses_strategy():
    odd = [edited(reorder), edited(rename), with_metric("more", 1.0), with_metric("loss", [1.0])]
    answers = [answer for answer, _ in BAD_IN_TRAINING.values()] + odd + [honest] * 5
    ours, foreign = (
        play_round(strategy, MODEL, lambda i: answers[seat_of(i)](i), nodes=len(answers))[0]
        for strategy in (DefendedStrategy(), DefendedStrategy(aggregator=FedAvg()))
    )
    for name in MODEL:
        np.testing.assert_allclose(foreign[name], ours[name], atol=1e-6)
