import numpy as np
import pytest

from fedcouple.errors import FedcoupleError
from tests.in_process import model_bytes, run_digits

OWN = """
import collections, random, threading
import numpy as np, torch
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg
from torch import nn

def normed(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, classes))

class Editing(FedAvg):
    def aggregate_train(self, number, replies):
        record, metrics = super().aggregate_train(number, replies := list(replies))
        arrays = self.edit({name: array.numpy() for name, array in record.items()}, replies)
        return ArrayRecord({name: Array(values) for name, values in arrays.items()}), metrics

class Schedule:
    steps = 0

class Remembering(Editing):
    def __init__(self, size=0.01):
        super().__init__()
        self.size, self.schedule, self.lock = size, Schedule(), threading.Lock()
        self.rng, self.dice = np.random.default_rng(0), random.Random(0)
        self.seen, self.past = collections.defaultdict(int), collections.deque(maxlen=2)
        self.shift = nn.Parameter(torch.zeros(10))
        self.optimizer = torch.optim.Adam([self.shift])

    def edit(self, arrays, replies):
        self.schedule.steps += 1
        self.seen[replies[0].metadata.src_node_id] += 1
        self.past.append((arrays["2.bias"], {np.float32(self.dice.random())}))
        self.shift.grad = torch.from_numpy(self.past[0][0].copy())
        self.optimizer.step()
        memory = self.schedule.steps + sum(self.seen) + min(self.past[0][1]) + self.rng.random()
        return arrays | {"2.bias": arrays["2.bias"] + self.size * memory * self.shift.numpy(force=True)}

class Unsavable(Editing):
    def edit(self, arrays, replies):
        self.schedule = Schedule()
        return arrays

class Saving(Unsavable):
    def state_dict(self): return {}
    def load_state_dict(self, state): pass

class Flat(Editing):
    def edit(self, arrays, replies): return {name: values.ravel() for name, values in arrays.items()}

class Diverging(Editing):
    def edit(self, arrays, replies): return arrays | {"2.bias": arrays["2.bias"] * np.nan}
"""
SMALL = ("attack.malicious=0", "federation.per-round=3", "training.epochs=1", "federation.rounds=4")
FLOWER = "strategy.name=flwr.serverapp.strategy"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("own") / "own_strategies.py").write_text(OWN)
    return file


def notices(run):
    return [notice for line in run.rounds() for notice in line.get("notices", ())]


@pytest.mark.parametrize(
    "strategy",
    [
        [f"{FLOWER}:FedAvgM", "strategy.server-momentum=0.9"],
        [f"{FLOWER}:FedAdam"],
        ["strategy.name={own}:Remembering"],
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, own, strategy):
    settings = (*SMALL, *(setting.format(own=own) for setting in strategy))
    whole = run_digits(tmp_path / "whole", *settings)
    run_digits(tmp_path / "broken", *settings, "federation.rounds=2")
    resumed = run_digits(tmp_path / "broken", *settings, resume=True)
    assert model_bytes(resumed) == model_bytes(whole)
    assert not notices(resumed)


def test_a_run_from_another_keeps_its_own_options(tmp_path, own):
    first = run_digits(tmp_path / "a", *SMALL, f"strategy.name={own}:Remembering", "federation.rounds=2")
    idle = run_digits(
        tmp_path / "b", *SMALL, f"strategy.name={own}:Remembering", "strategy.size=0", origin=first.path
    )
    plain = run_digits(tmp_path / "c", *SMALL, f"{FLOWER}:FedAvg", origin=first.path)
    assert model_bytes(idle) == model_bytes(plain)


def test_state_that_cannot_be_saved_is_named_unless_the_strategy_saves_itself(tmp_path, own):
    told = notices(run_digits(tmp_path / "a", *SMALL, f"strategy.name={own}:Unsavable"))
    assert told[0].startswith("Checkpoints cannot hold the strategy's schedule")
    assert not notices(run_digits(tmp_path / "b", *SMALL, f"strategy.name={own}:Saving"))


def test_what_a_strategy_returns_is_checked(tmp_path, own):
    with pytest.raises(FedcoupleError, match=r"'0.weight' in shape \(64, 64\), but gave one of shape \(4096"):
        run_digits(tmp_path / "flat", *SMALL, f"strategy.name={own}:Flat")
    diverging = run_digits(tmp_path / "nan", *SMALL, f"strategy.name={own}:Diverging")
    assert notices(diverging) == 4 * ["The aggregator's result is not finite, and is not used."]
    assert np.isfinite(diverging.checkpoint().model["2.bias"]).all()
    momentum = (f"{FLOWER}:FedAvgM", "strategy.server-momentum=0.9", f"model.name={own}:normed")
    run = run_digits(tmp_path / "momentum", *SMALL, *momentum)
    assert run.checkpoint().model["1.running_var"].min() > 0
    assert "made a variance negative" in notices(run)[0]
