import numpy as np
import pytest

from fedcouple.client.local import LocalClient
from fedcouple.errors import SettingsError
from fedcouple.server.checks import checked_config, recorded_config
from fedcouple.server.evaluation import initial_model
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.sites import Site
from fedcouple.tasks.task import Examples, Schema
from fedcouple.tasks.weights import arrays_of
from tests.in_process import run_digits

PIXELS = Schema(tuple("abcd"), (1, 2, 2), pixels=True)
EXAMPLES = Examples(np.full((4000, 1, 2, 2), 200, np.uint8), np.arange(4000) % 4)


def digits(*overrides):
    return checked_config("digits", overrides)


def test_a_group_has_its_share_of_the_clients_or_those_named():
    config = digits("sites.a.share=0.2", "sites.b={clients = ['client-3']}", "sites.c.epochs=1")
    members = {name: [i for i in range(30) if name in Site(config, i).groups] for name in "abc"}
    assert (len(members["a"]), members["b"], len(members["c"])) == (6, [3], 30)


def test_noise_size_and_a_transform_change_the_examples_once_and_for_all(tmp_path):
    (tmp_path / "scanner.py").write_text("def brighter(inputs, rng):\n    return inputs * 1.5\n")
    config = digits(f"sites.a.transform={tmp_path}/scanner.py:brighter", "sites.a.label-noise=0.3")
    changed = Site(config, 0).examples(PIXELS, EXAMPLES)
    assert (changed.inputs.dtype, set(changed.inputs.ravel())) == (np.uint8, {255})
    assert (changed.labels != EXAMPLES.labels).mean() == pytest.approx(0.3, abs=0.025)
    assert (changed.labels == Site(config, 0).examples(PIXELS, EXAMPLES).labels).all()
    assert (changed.labels != Site(config, 1).examples(PIXELS, EXAMPLES).labels).any()
    numbered = Examples(np.arange(4000.0)[:, None], EXAMPLES.labels)
    small = Site(digits("sites.a.size=0.1"), 0).examples(PIXELS, numbered)
    assert len(small) == 400
    assert (small.inputs[:, 0] % 4 == small.labels).all()


def test_a_site_trains_by_its_own_settings():
    def trained(*overrides):
        config = digits(*overrides)
        task = shared_task(config.data)
        client = LocalClient(config, task.schema, task.train.take(slice(40)), 0, False)
        return client.train(arrays_of(initial_model(config, task.schema)), 1, config.training)[0]["0.weight"]

    own = ("learning-rate=0.3", "epochs=3", "batch-size=8")
    assert (trained(*(f"sites.a.{s}" for s in own)) == trained(*(f"training.{s}" for s in own))).all()


def test_late_and_absent_sites_get_no_seat(tmp_path):
    late = "sites.late={clients = 'client-0', joins = 3}"
    down = "sites.down={clients = 'client-1', outages = [2, 3]}"
    overrides = (late, down, "federation.clients=10", "federation.rounds=4", "training.batch-size=100")
    folder = run_digits(tmp_path, *overrides)
    seated = [{update["client"] for update in line["updates"]} for line in folder.rounds()]
    assert [("client-0" in now, "client-1" in now) for now in seated] == [(0, 1), (0, 0), (1, 0), (1, 1)]
    assert recorded_config(folder) == digits(*overrides)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("sites.a.lable-noise=0.1", "did you mean sites.a.label-noise"),
        ("sites.label-noise=0.1", "sites.label-noise: .* such as sites.NAME.label-noise"),
        ("sites.a.outages=[5, 2]", "sites.a.outages: give a first and a last round"),
        ("sites.a.clients=client-30", "no 'client-30'"),
        ("sites.a={clients = 'client-1', share = 0.5}", "not both"),
        ("sites.a.joins=2", "no client is there in round 1"),
        ("sites.a.transform=math:sqrt", "sites.a.transform: calling"),
        ("sites=[{share = 0.5}]", r"sites: .*\[sites.NAME\]"),
    ],
)
def test_a_bad_site_names_its_cause(setting, expected):
    with pytest.raises(SettingsError, match=expected):
        digits(setting)
