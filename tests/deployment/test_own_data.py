import json

import numpy as np
import pytest

from fedcouple.launch.processes import free_port
from tests.deployment.harness import rounds_of


def write_table(path, labels, columns=("height", "weight")):
    generator, centres = (
        np.random.default_rng(0),
        {"cat": (0, 0), "dog": (5, 0), "owl": (0, 5), "yak": (5, 5)},
    )
    rows = [",".join([*columns, "label"])]
    for label in labels * 60:
        values = dict(zip(("height", "weight"), generator.normal(centres[label]), strict=True))
        rows.append(",".join([*(f"{values[column]:.4f}" for column in columns), label]))
    path.write_text("\n".join(rows))


@pytest.mark.flower
def test_sites_train_on_their_own_files_and_one_with_bad_files_says_so(commands, tmp_path):
    write_table(tmp_path / "server.csv", ["cat", "dog", "owl"])
    write_table(tmp_path / "client-0.csv", ["owl", "dog", "cat"], columns=("weight", "height"))
    write_table(tmp_path / "clinic.csv", ["cat", "yak"])
    (tmp_path / "job.toml").write_text("[federation]\nrounds = 3\n[training]\nlearning-rate = 0.1\n")
    assert commands.start("fedcouple", "init", "keys", "--clients", 1, "--host", "localhost").wait() == 0
    assert commands.start("fedcouple", "enrol", "keys", "--name", "clinic").wait() == 0

    proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{free_port()}")  # to be ignored

    def start(role, name, *options):
        own = ("--credentials", f"keys/{name}", "--set", f"data.path={name}.csv")
        return commands.start("fedcouple", role, "job.toml", *own, *options, variables=proxies)

    address = f"localhost:{free_port()}"
    server = start("server", "server", "--listen", address, "--out", "run")
    good, bad = (start("client", name, "--server", address) for name in ("client-0", "clinic"))
    assert [command.wait() for command in (bad, good, server)] == [1, 0, 0]
    assert "yak" in bad.output
    assert "Traceback" not in bad.output
    first = {update["client"]: update for update in rounds_of(tmp_path / "run")[0]["updates"]}
    assert first["clinic"]["verdict"] == "rejected"
    assert "yak" not in first["clinic"]["reason"] + server.output
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["accuracy"] > 0.9
