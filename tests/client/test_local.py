import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedcouple.client.attacks import build_attack
from fedcouple.client.local import LocalClient
from fedcouple.config import Config, Training
from fedcouple.settings import load_config
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.models import build_model
from fedcouple.tasks.task import Schema
from fedcouple.tasks.training import train
from fedcouple.tasks.tuning import for_evaluation, tuned
from fedcouple.tasks.weights import arrays_of

IMAGES = Schema(classes=tuple("abc"), shape=(1, 12, 12))


def test_tuned_training_equals_plain_sgd():
    rng = np.random.default_rng(0)
    features, labels = rng.random((35, 1, 12, 12), np.float32), rng.integers(3, size=35)
    plain = build_model(Config(), IMAGES)
    fast = tuned(copy.deepcopy(plain), IMAGES.shape, torch.device("cpu"))
    settings = Training.model_validate({"decay": 0.5, "decay-every": 2})
    train(fast, features, labels, settings, 3, np.random.default_rng(1))

    same = np.random.default_rng(1)
    same.integers(2**63)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.005, momentum=0.5)
    for rows in np.split(same.permutation(35), [10, 20, 30]):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            plain(torch.tensor(features[rows])), torch.tensor(labels[rows])
        ).backward()
        optimizer.step()
    for name, values in arrays_of(plain).items():
        np.testing.assert_allclose(arrays_of(fast)[name], values, atol=1e-5)
    inputs = torch.tensor(features)
    folded = for_evaluation(fast, inputs[:2])
    assert [type(layer).__name__ for layer in folded[1:4]] == ["Identity", "MaxPool2d", "ReLU"]
    assert fast[4].weight.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(folded(inputs), plain.eval()(inputs), atol=1e-4, rtol=1e-4)


def test_a_model_that_views_its_activations_still_runs():
    class Viewing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.out = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(16, 2)

        def forward(self, images):
            return self.out(self.conv(images).view(len(images), -1))

    assert tuned(Viewing(), (3, 4, 4), torch.device("cpu"))(torch.ones(5, 3, 4, 4)).shape == (5, 2)


def digits(*overrides):
    config = load_config("digits", ["attack.start=1", *overrides])
    return config, shared_task(config.data)


def test_a_selective_flip_changes_its_portion_of_the_source_alone():
    config, task = digits("attack.portion=0.3")
    examples = task.train.take(np.arange(1000))
    labels = build_attack(config, task.schema).poison_data(examples, np.random.default_rng(0)).labels
    changed = labels != examples.labels
    assert changed.sum() == round(0.3 * (examples.labels == 1).sum())
    assert (set(examples.labels[changed]), set(labels[changed])) == ({1}, {9})


@pytest.fixture
def update_under():
    config, task = digits()
    base = arrays_of(build_model(config, task.schema))

    def update(*overrides, malicious=True):
        config, _ = digits(*overrides)
        client = LocalClient(config, task.schema, task.train.take(np.arange(60)), 0, malicious)
        trained, _ = client.train(base, 1, config.training)
        return np.concatenate([(trained[name] - base[name]).ravel() for name in base])

    return update


def test_attacks_on_the_update(update_under):
    honest, flipped = update_under(malicious=False), update_under()
    np.testing.assert_allclose(update_under("attack.name=sign-flip"), -honest, atol=1e-6)
    np.testing.assert_allclose(update_under("attack.scale=10"), 10 * flipped, atol=1e-5)
    np.testing.assert_array_equal(update_under("attack.start=2"), honest)
    replacement = update_under("attack.name=model-replacement")
    np.testing.assert_allclose(replacement, 10 * update_under("attack.name=backdoor"), atol=1e-5)
    random = update_under("attack.name=random")
    assert np.linalg.norm(random) == pytest.approx(np.linalg.norm(honest), rel=0.05)
    assert abs(np.corrcoef(random, honest)[0, 1]) < 0.05
    frozen = update_under("attack.freeze-output=true")
    assert frozen[:-650].any()
    assert not frozen[-650:].any()


def test_injected_noise_has_its_deviation(update_under):
    noise = update_under("training.update-noise=0.5", malicious=False) - update_under(malicious=False)
    assert noise.std() == pytest.approx(0.5, rel=0.05)
    one_step = ("training.epochs=1", "training.batch-size=60")
    noise = update_under(*one_step, "training.gradient-noise=2") - update_under(*one_step)
    assert noise.std() == pytest.approx(0.1 * 2, rel=0.05)


def test_a_clipped_gradient_keeps_its_direction_and_a_small_one_is_left_alone(update_under):
    one_step = ("training.epochs=1", "training.batch-size=60")
    plain = update_under(*one_step)
    clipped = update_under(*one_step, "training.gradient-clip=0.05")
    assert clipped == pytest.approx(plain / np.linalg.norm(plain) * 0.1 * 0.05, abs=1e-7)
    assert (update_under(*one_step, "training.gradient-clip=1000") == plain).all()


def test_noise_does_not_come_from_torchs_generator(update_under, monkeypatch):
    def noise(seed):
        return update_under(f"seed={seed}", "training.update-noise=9", "training.gradient-noise=9")

    monkeypatch.setattr(
        torch, "default_generator", SimpleNamespace(manual_seed=lambda _: torch.manual_seed(0))
    )
    assert (noise(1) == noise(1)).all()
    assert abs(np.corrcoef(noise(1), noise(1 + 2**32))[0, 1]) < 0.05


def test_a_deployed_client_never_sends_the_same_noise_twice():
    config, task = digits("training.update-noise=9")
    base = arrays_of(build_model(config, task.schema))
    client = LocalClient(config, task.schema, task.train.take(np.arange(10)), 0, False, deployed=True)
    first, again = (client.train(base, 1, config.training)[0]["0.weight"] for _ in range(2))
    assert (first - again).std() == pytest.approx(9 * 2**0.5, rel=0.1)
