from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import Krum
from tests.support import play_round, small_model


def test_a_strategy_in_another_app_records_its_notices_too(tmp_path):
    play_round(Krum(num_malicious_nodes=4, run_folder=tmp_path), small_model())
    (line,) = RunFolder(tmp_path).rounds()
    assert ["guarantee is void" in notice for notice in line["notices"]] == [True]
