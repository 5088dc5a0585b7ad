import pytest

from pinfold.protocols.api.runs import Verdict
from pinfold.protocols.tfp.contract import Expected
from pinfold.protocols.tfp.stages import agrees, conclusion


@pytest.mark.parametrize(
    ("expected", "result", "score", "agreed"),
    [
        ({}, "verified", 0.3, True),
        ({}, "error", None, False),
        ({}, None, None, False),
        ({"score": 0.3}, "verified", 0.1 + 0.2, True),
        ({"score": 0.3}, "verified", 0.301, False),
        ({"score": 0}, "verified", None, False),
        ({"score": 0.3, "tolerance": 0.1}, "verified", 0.4, True),
        ({"score": 0.3, "tolerance": 0.1}, "verified", 0.41, False),
    ],
)
def test_a_fixture_agrees_on_its_result_and_within_its_tolerance(expected, result, score, agreed):
    assert agrees(Expected(result="verified", **expected), result, score) is agreed


def test_the_score_is_the_last_scored_stages_and_only_a_verified_submission_has_one():
    stages = [Verdict(result="verified", score=score) for score in (1, 0, None)]
    assert conclusion(stages) == Verdict(result="verified", score=0)
    assert conclusion([*stages, Verdict(result="refuted")]) == Verdict(result="refuted")
