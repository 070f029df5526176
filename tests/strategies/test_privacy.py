import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import kstest, norm

from fedcouple.defence.privacy import NoisedUpdates, Privacy
from fedcouple.defence.rules.median import MedianRule
from fedcouple.runs.lines import line_of
from fedcouple.runs.storage import pack
from fedcouple.strategies import CouplingFilter, DefendedStrategy, DPFedAvg, Krum
from tests.support import (
    LocalGrid,
    assert_same_model,
    flattened,
    honest,
    nudged,
    play_round,
    record_of,
    reply_to,
    seat_of,
    small_model,
)

MODEL = small_model()
both_modes = pytest.mark.parametrize("noise_on", ["update", "aggregate"])


def zeros(**shapes):
    return {name.replace("_", "."): np.zeros(shape, np.float32) for name, shape in shapes.items()}


def step_of(strategy, model, models, seats=None):
    """The step from one round in which the first seats reply with `models` and the rest drop out."""

    def answer(instruction):
        seat = seat_of(instruction)
        return reply_to(instruction, models[seat], 10**seat) if seat < len(models) else None

    return flattened(play_round(strategy, model, answer, nodes=seats or len(models))[0]) - flattened(model)


@both_modes
@pytest.mark.parametrize("replies", [8, 3])
def test_every_array_gets_gaussian_noise_of_the_stated_size(storage, noise_on, replies):
    # The observer reads all of the output layer, a sample of the hidden one and none of the vector.
    model = zeros(hidden_weight=(500, 200), hidden_scale=6000, out_weight=(12, 500))
    step = step_of(DPFedAvg(2.0, 0.1, noise_on=noise_on, seed=0), model, [model] * replies, seats=8)
    expected = 0.2 / replies**0.5 if noise_on == "update" else 0.2 / 8
    for part in np.split(step, [100_000, 106_000]):
        assert part.std() == pytest.approx(expected, rel=0.03)
        assert kstest(part[:6000] / expected, "norm").pvalue > 0.001


@pytest.mark.parametrize(
    "model",
    [MODEL, small_model(classes=150), {"coef_": np.zeros(5), "intercept_": np.zeros(1)}, zeros(values=9)],
    ids=["network", "many classes", "one logit", "no output layer"],
)
def test_no_value_is_released_twice_with_fresh_noise(storage, monkeypatch, model):
    reads = {name: np.zeros((10, values.size), int) for name, values in model.items()}
    read = NoisedUpdates.array

    def counting(self, name, rows=slice(None), values=slice(None)):
        reads[name][rows, values] += 1
        return read(self, name, rows, values)

    monkeypatch.setattr(NoisedUpdates, "array", counting)
    play_round(DPFedAvg(1.0, 0.1), model)
    assert max(counts.max() for counts in reads.values()) == 1


def test_the_evidence_and_the_model_share_one_draw_of_noise(storage):
    strategy = DPFedAvg(1.0, 0.1)
    model, _ = play_round(strategy, MODEL)
    evidence = strategy.last_round.evidence
    for name, seen in (("out.bias", evidence.rise), ("out.weight", evidence.row_sketches)):
        np.testing.assert_allclose(model[name] - MODEL[name], seen.mean(axis=0), atol=1e-6)
    assert evidence.row_sketches.std() == pytest.approx(0.1, rel=0.15)


@both_modes
def test_updates_are_clipped_and_weighted_equally_by_hand(storage, noise_on):
    model = {"a": np.zeros(1), "b": np.zeros(())}
    models = [{"a": [30.0], "b": 40.0}, {"a": [0.0], "b": -0.4}]
    assert step_of(DPFedAvg(0, 1.0, noise_on=noise_on), model, models) == pytest.approx([0.3, 0.2])


@both_modes
@pytest.mark.parametrize("replies", [6, 2, 1])
@pytest.mark.parametrize("name", ["matrix", "scalar", "half", "double", "norm.running_var"])
def test_one_client_moves_the_step_by_no_more_than_the_noise_allows_for(storage, noise_on, replies, name):
    model = zeros(matrix=(3, 4), scalar=()) | {
        "half": np.zeros(3, np.float16),
        "double": np.zeros(3),
        "norm.running_var": np.full(3, 100, np.float32),
    }
    steps = [
        step_of(
            DPFedAvg(1.0, 0.5, noise_on=noise_on, seed=0),
            model,
            [model | {name: model[name] + change}] + [model] * (replies - 1),
            seats=6,
        )
        for change in (90, -90)
    ]
    divisor = replies if noise_on == "update" else 6
    assert np.linalg.norm(steps[0] - steps[1]) == pytest.approx(2 * 0.5 / divisor, rel=0.005)


@both_modes
def test_integer_buffers_stay_outside_the_norm_and_keep_their_values(noise_on):
    model = {"values": np.zeros(2), "counter": np.array(7), "mask": np.array([True, False])}
    sent = {"values": [0.3, 0.4], "counter": np.array(10**6), "mask": np.array([False, True])}
    found, _ = play_round(DPFedAvg(0, 1.0, noise_on=noise_on), model, lambda i: reply_to(i, sent), nodes=2)
    assert_same_model(found, model | {"values": np.array([0.3, 0.4])})


@both_modes
def test_heavy_noise_leaves_variances_positive_and_values_finite(noise_on):
    strategy, model = DPFedAvg(1e6, 1.0, noise_on=noise_on, seed=0), MODEL | {"half": np.ones(50, np.float16)}
    for number in range(1, 6):
        model, _ = play_round(strategy, model, lambda i, sent=model: reply_to(i, sent), number)
        assert (model["norm.running_var"] > 0).all()
        assert np.isfinite(flattened(model)).all()


def exact_epsilon(mu, delta):
    """ε of a Gaussian mechanism whose sensitivity is `mu` times its noise, from the closed form of its δ."""

    def excess(epsilon):
        tail = np.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
        return norm.cdf(mu / 2 - epsilon / mu) - tail - delta

    return brentq(excess, 0, 1e4)


@both_modes
@pytest.mark.parametrize(("multiplier", "delta"), [(0.5, 1e-5), (8.0, 1e-3)])
def test_epsilon_composes_over_rounds_and_sampling_earns_nothing(noise_on, multiplier, delta):
    strategy = DPFedAvg(multiplier, 0.1, noise_on=noise_on, delta=delta, fraction_train=0.2)
    for number in range(1, 4):
        _, metrics = play_round(strategy, MODEL, number=number)
        assert metrics["epsilon"] == pytest.approx(
            exact_epsilon(2 * number**0.5 / multiplier, delta), rel=1e-4
        )
    guarantee = strategy.last_round.privacy
    assert (guarantee.delta, guarantee.nominal, guarantee.void_because) == (delta, False, None)
    assert "one client" in guarantee.adjacency


@both_modes
def test_noise_is_fresh_without_a_seed_and_epsilon_is_nominal_with_one(noise_on):
    def run(seed):
        np.random.seed(0)
        return play_round(DPFedAvg(1.0, 0.1, noise_on=noise_on, seed=seed), MODEL)

    assert (run(None)[0]["out.weight"] != run(None)[0]["out.weight"]).all()
    assert_same_model(run(3)[0], run(3)[0])
    assert "nominal-epsilon" in run(3)[1] and "epsilon" not in run(3)[1]


def test_seeded_noise_differs_between_rounds():
    strategy = DPFedAvg(1.0, 0.1, seed=0)
    first, second = (play_round(strategy, MODEL, lambda i: reply_to(i, MODEL), n)[0] for n in (1, 2))
    assert (first["out.weight"] != second["out.weight"]).all()


def private(noise_on, multiplier=0.5, clipping_norm=0.1, **stages):
    privacy = Privacy(noise_multiplier=multiplier, clipping_norm=clipping_norm, noise_on=noise_on)
    return DefendedStrategy(privacy=privacy, seed=0, **stages)


GUARANTEED = {
    "update": lambda: private("update"),
    "aggregate": lambda: private("aggregate"),
    "filter": lambda: CouplingFilter(aggregator=private("update"), seed=0),
    "krum": lambda: private("update", rule=Krum(num_nodes_to_select=3).pipeline.rule),
    "median": lambda: private("update", rule=MedianRule()),
}


@pytest.mark.parametrize("kind", GUARANTEED)
def test_all_that_is_released_depends_on_the_clipped_updates_alone(storage, kind):
    """Two federations differ in everything else: norms, sizes, counters and metrics."""
    model = {name: 0 * values for name, values in MODEL.items() if "running" not in name}

    def released(factor):
        def answer(instruction):
            seat = seat_of(instruction)
            sent = nudged(model, np.random.default_rng(seat), size=factor**seat)  # powers of 2 scale exactly
            sent["norm.num_batches_tracked"] += factor * seat
            return reply_to(instruction, sent, 1 + factor**seat, {"loss": float(factor)})

        strategy = GUARANTEED[kind]()
        next_model, metrics = play_round(strategy, model, answer)
        result = strategy.last_round
        assert result.privacy.epsilon > 0
        evidence = result.evidence and vars(result.evidence)
        return pack([next_model, dict(metrics), line_of(result), evidence, strategy.pipeline.state()])

    assert released(1) == released(2)


def test_noise_on_the_aggregate_withholds_evidence_and_coupling():
    strategy = DPFedAvg(1.0, 0.1, noise_on="aggregate")
    _, metrics = play_round(strategy, MODEL)
    assert (strategy.last_round.evidence, strategy.last_round.coupling) == (None, None)
    assert not {"coupled", "loss"} & set(metrics)
    assert strategy.pipeline.state()["watch"]["updates"] == []


VOID = {
    "no noise": (lambda: private("update", multiplier=0), "multiplier is 0"),
    "filter": (lambda: CouplingFilter(aggregator=private("aggregate")), "chosen by their content"),
    "krum": (lambda: private("aggregate", rule=Krum().pipeline.rule), "chosen by their content"),
    "median": (lambda: private("aggregate", rule=MedianRule()), "chosen by their content"),
}


@pytest.mark.parametrize("kind", VOID)
def test_a_void_combination_reports_no_epsilon_and_says_why(kind, caplog):
    build, reason = VOID[kind]
    strategy = build()
    model, metrics = play_round(strategy, MODEL)
    assert model is not None and not {"epsilon", "nominal-epsilon"} & set(metrics)
    assert strategy.last_round.privacy.epsilon is None
    assert reason in strategy.last_round.privacy.void_because and reason in caplog.text


@pytest.mark.parametrize(("bound", "expected"), [(100.0, [2, 2]), (2.0, [1.2, 1.6])])
def test_noise_on_the_aggregate_gives_the_median_clipped_updates(bound, expected):
    models = [{"values": row} for row in np.array([[2.0, 0], [1, 2], [30, 40]])]
    strategy = private("aggregate", multiplier=0, clipping_norm=bound, rule=MedianRule())
    assert step_of(strategy, {"values": np.zeros(2)}, models) == pytest.approx(expected)


def test_clients_do_not_evaluate_unless_asked_and_then_the_guarantee_is_void(caplog):
    quiet, asking = DPFedAvg(1.0, 0.1), DPFedAvg(1.0, 0.1, fraction_evaluate=1.0)
    assert not quiet.start(LocalGrid(honest), record_of(MODEL), num_rounds=1).evaluate_metrics_clientapp
    assert quiet.last_round.privacy.epsilon > 0
    assert asking.start(LocalGrid(honest), record_of(MODEL), num_rounds=1).evaluate_metrics_clientapp
    assert asking.last_round.privacy.epsilon is None
    assert "evaluation metrics" in asking.last_round.privacy.void_because
    assert "No privacy guarantee" in caplog.text


def test_a_model_trained_without_noise_has_no_guarantee_later():
    plain, noisy = DefendedStrategy(), DPFedAvg(1.0, 0.1)
    model, _ = play_round(plain, MODEL)
    noisy.pipeline.restore(plain.pipeline.state())
    play_round(noisy, model, number=2)
    assert "without noise" in noisy.last_round.privacy.void_because


def test_the_account_carries_over_to_another_multiplier_and_stays_nominal():
    first, second = DPFedAvg(1.0, 0.1, seed=0), DPFedAvg(2.0, 0.3)
    play_round(first, MODEL)
    second.pipeline.restore(first.pipeline.state())
    _, metrics = play_round(second, MODEL, number=2)
    assert metrics["nominal-epsilon"] == pytest.approx(exact_epsilon((4 + 1) ** 0.5, 1e-5), rel=1e-4)


@pytest.mark.parametrize(
    "bad",
    [
        {"noise_multiplier": -1},
        {"clipping_norm": 0},
        {"clipping_norm": np.nan},
        {"delta": 1},
        {"noise_on": "x"},
    ],
)
def test_bad_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        DPFedAvg(**{"noise_multiplier": 1, "clipping_norm": 1} | bad)
