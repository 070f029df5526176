import numpy as np
import pytest
from scipy.stats import t

from fedcouple.defence.screening.cases import ALLOWANCE, Cases
from fedcouple.defence.screening.policy import Policy
from fedcouple.defence.screening.signals.scores import Scores

CLIENTS = list("abcdefghij")


@pytest.mark.parametrize(("proof_while_in", "banned"), [(8, False), (10, True)])
def test_a_pair_is_not_banned_on_what_it_shows_only_while_kept_out(proof_while_in, banned):
    cases = Cases()
    policy = Policy(cases, 0.003, bans=True)
    pair = np.isin(CLIENTS, ["a", "b"])[:, None]
    first = t.isf(np.exp(-proof_while_in - ALLOWANCE), 12)
    for number, score in enumerate([first, 50, 50, 50], start=1):
        values = score * pair
        scores = Scores("sign", values, values, values, np.ones((10, 3)), True, np.zeros(10, bool))
        policy.begin(number, CLIENTS, 10, alike=[])
        cases.add(number, dict(enumerate(CLIENTS)), np.zeros(10, bool), [scores], policy.population)
        policy.survey({"sign": scores})
        rulings = [policy.rule(client, row, {"sign": scores}) for row, client in enumerate("ab")]
        cases.note_exclusions(CLIENTS, 1.0 - pair[:, 0], below=0.5)
    assert [ruling.banned for ruling in rulings] == [banned] * 2
