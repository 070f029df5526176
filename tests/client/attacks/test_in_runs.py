"""Attacks in whole runs on digits, which share their clean rounds."""

import numpy as np
import pytest

from fedcouple.client.app import train
from fedcouple.client.attacks import coalition
from fedcouple.client.attacks.evasion import FilterCopy
from fedcouple.client.attacks.vectors import flat
from fedcouple.client.local import LocalClient
from fedcouple.errors import SettingsError
from fedcouple.runs.folder import RunFolder
from fedcouple.scenario.truth import Scenario
from fedcouple.server.checks import checked_config
from fedcouple.server.evaluation import initial_model
from fedcouple.server.jobs import prepare
from fedcouple.studies.clean_success import clean_success
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.weights import arrays_of
from tests.in_process import model_bytes, run_all, run_digits

CLEAN, END = 14, 20
SKEWED = ("data.partition=dirichlet", f"attack.start={CLEAN + 1}", "strategy.name=fedavg")


def settings(attack, rounds=END):
    return [*SKEWED, f"federation.rounds={rounds}", *(f"attack.{setting}" for setting in attack.split())]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run_digits(tmp_path_factory.mktemp("clean") / "run", *settings("", CLEAN))


@pytest.fixture(scope="module")
def reference(clean, tmp_path_factory):
    return run_digits(tmp_path_factory.mktemp("absent") / "run", *settings("absent=true"), origin=clean.path)


@pytest.fixture
def attacked(clean, tmp_path):
    return lambda attack, *more: run_digits(tmp_path / "run", *settings(attack), *more, origin=clean.path)


@pytest.mark.parametrize("attack", ["alie z=3", "ipm", "min-max", "min-sum", "fang", "fang against=krum"])
def test_untargeted_attacks_cost_plain_averaging_accuracy(attacked, reference, attack):
    lost = reference.summary()["accuracy"] - attacked(f"name={attack}").summary()["accuracy"]
    assert lost > 0.03


@pytest.mark.parametrize(
    "attack",
    [
        "constrain-and-scale",
        "neurotoxin",
        "dba",
        "layer-wise",
        "optimised-trigger epochs=6",
        "backdoor disguise=honest-head bound=4 epochs=6",
        "backdoor disguise=blind-head",
        "backdoor decouple=split",
        "backdoor decouple=noise",
    ],
)
def test_backdoors_get_into_a_plain_average(attacked, reference, attack):
    run = attacked(f"name={attack} portion=0.5")
    before = clean_success(checked_config("digits", settings("")), run, reference)
    assert run.summary()["attack_success"] - before > 0.2


@pytest.mark.parametrize("attack", ["disguise=honest-head bound=4", "disguise=blind-head", "ramp=6"])
def test_hidden_flips_cost_plain_averaging_recall(attacked, reference, attack):
    # The worst of several flips, since a few skewed clients may hold little of any one class.
    run = attacked(f"{attack} source=[0,1,2,3,4] target=[5,6,7,8,9]")
    assert max(np.subtract(reference.summary()["recall"], run.summary()["recall"])[:5]) > 0.1


@pytest.mark.parametrize("attack", ["name=neurotoxin", "name=optimised-trigger steps=2 evade=true"])
def test_memory_survives_a_resume_and_workers_that_share_nothing(clean, tmp_path, attack):
    def on_a_new_worker(instruction):
        coalition._results_of.cache_clear()
        return train(instruction, None)

    unbroken = run_digits(tmp_path / "a", *settings(attack, CLEAN + 2), origin=clean.path)
    run_digits(tmp_path / "b", *settings(attack, CLEAN + 1), origin=clean.path)
    config = checked_config("digits", settings(attack, CLEAN + 2))
    run_all([prepare(config, tmp_path / "b", resume=True)], on_a_new_worker)
    assert model_bytes(RunFolder(tmp_path / "b")) == model_bytes(unbroken)
    assert unbroken.checkpoint().coalition["memory"]


OWN = """
import numpy as np
from fedcouple.client.attacks import Attack, Options

class Settings(Options):
    step: int = 1

class Counts(Attack):
    options_type = Settings

    def poison_update(self, update, rng):
        known = self.coalition
        known.memory["count"] = known.memory.get("count", np.array(0)) + self.attack_options.step
        known.memory["last"] = np.array([known.round, known.index, *known.seated])
        known.memory[f"seen {known.index}"] = np.array(len(known.members))
        return update
"""


def test_an_own_attack_has_options_and_a_shared_memory(attacked, tmp_path):
    (tmp_path / "counting_attack.py").write_text(OWN)
    name = f"name={tmp_path / 'counting_attack.py'}:Counts"
    run = attacked(f"{name} step=10")
    memory, scenario = dict(run.checkpoint().coalition["memory"]), Scenario(checked_config("digits", SKEWED))
    seated = [
        sorted(scenario.indices[update["client"]] for update in line["updates"] if update["poisoned"])
        for line in run.own_rounds()
    ]
    assert memory.pop("count") == 10 * sum(map(bool, seated))
    assert memory.pop("last").tolist() == [END, seated[-1][0], *seated[-1]]
    assert memory == {f"seen {index}": 6 for indices in seated for index in indices}
    with pytest.raises(SettingsError, match=r"attack\.step: input should be a valid integer"):
        checked_config("digits", settings(f"{name} step=many"))


def test_an_option_of_another_attack_is_refused():
    with pytest.raises(SettingsError, match=r"attack\.z: unknown key.*this attack's options: .*epsilon"):
        checked_config("digits", settings("name=ipm z=2"))


def deployed(attack):
    """A site that attacks alone, and a function from a round and a model to its update."""
    config = checked_config("digits", ["attack.start=1", *(f"attack.{s}" for s in attack.split())])
    task = shared_task(config.data)
    client = LocalClient(config, task.schema, task.train.take(np.arange(60)), 0, True, deployed=True)
    base = arrays_of(initial_model(config, task.schema))

    def update(number, shift=0):
        model = {name: values + np.float32(shift) * (name == "2.weight") for name, values in base.items()}
        trained, _ = client.train(model, number, config.training)
        return flat({name: trained[name] - model[name] for name in model})

    return update


def test_a_slow_poison_grows_in_equal_steps():
    honest, full, slow = deployed("skip=1"), deployed(""), deployed("ramp=4")
    for number, strength in ((1, 0.25), (3, 0.75), (9, 1)):
        expected = honest(number) + strength * (full(number) - honest(number))
        np.testing.assert_allclose(slow(number), expected, atol=1e-6)


@pytest.mark.parametrize(("tolerated", "strength"), [(2, 1), (0.4, 0.35), (0.01, 0)])
def test_an_evading_attacker_sends_the_most_that_its_copy_accepts(monkeypatch, tolerated, strength):
    honest = deployed("skip=1")(1)
    poison = deployed("")(1) - honest

    def judge(self, model, replies):
        moves = {c: flat({name: r.model[name] - model[name] for name in model}) for c, r in replies.items()}
        return {c: np.linalg.norm(m - honest) < tolerated * np.linalg.norm(poison) for c, m in moves.items()}

    monkeypatch.setattr(FilterCopy, "judge", judge)
    monkeypatch.setattr("fedcouple.client.attacks.evasion.REHEARSALS", 1)
    np.testing.assert_allclose(deployed("evade=true")(1), honest + strength * poison, atol=1e-6)


def test_a_deployed_attacker_remembers_the_last_model_and_resamples_its_own_data():
    neurotoxin = deployed("name=neurotoxin trained=0.86694")  # all but 640 values: the output layer's weight
    assert neurotoxin(1)[-650:-10].any()
    update = neurotoxin(2, shift=0.01)
    assert update[:-650].any()
    assert not update[-650:-10].any()
    below, above = deployed("name=alie z=1")(1), deployed("name=alie z=-1")(1)
    assert (below <= above).all()
    assert np.mean(below < above) > 0.5
