import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.daemon.areas.checks.builtins.sat_assignment import judge

FORMULA = b"c three variables\np cnf 3 2\n1 -2 0\n2 3 0\n"
VARIABLES = 6
LITERALS = st.integers(-VARIABLES, VARIABLES).filter(bool)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sat")

    def check(assignment, formula=FORMULA):
        (folder / "assignment").write_bytes(assignment)
        (folder / "formula").write_bytes(formula)
        return judge(str(folder / "assignment"), str(folder / "formula"))

    return check


def saved(draw, text):
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])))
    return draw(st.sampled_from([bytes, gzip.compress, bz2.compress]))(data)


@pytest.mark.slow
@seeded
@given(
    st.lists(st.lists(LITERALS, min_size=1, max_size=5), max_size=6),
    st.lists(st.booleans(), min_size=VARIABLES, max_size=VARIABLES),
    st.data(),
)
def test_every_spelling_gives_the_verdict_of_direct_evaluation(check, clauses, values, data):
    gap = st.sampled_from([" ", "\t", "  ", "\n", "\n\n ", "\nc 1 2 0 é\n"])
    body = "".join(f"{literal}{data.draw(gap)}" for clause in clauses for literal in [*clause, 0])
    ending = data.draw(st.sampled_from(["", "\n%\n0\n\n", "\n\x1a"]))
    formula = f"c p cnf 1 1\np  cnf {VARIABLES}  {len(clauses)} \n{body}{ending}"
    true = [n if value else -n for n, value in enumerate(values, 1)]
    words = [str(literal) for literal in true]
    spellings = [
        " ".join(words),
        ", ".join(words),
        "\n".join([*words, "0"]),
        f"SAT\n{' '.join(words)} 0\n",
        f"solver 1.0\nc hi\ns SATISFIABLE\nv {' '.join(words[:2])}\nv {' '.join(words[2:])}\nv 0\n",
        json.dumps(true),
        json.dumps(values, indent=1),
    ]
    verdict = check(saved(data.draw, data.draw(st.sampled_from(spellings))), saved(data.draw, formula))
    falsified = [n for n, clause in enumerate(clauses, 1) if not set(clause) & set(true)]
    assert verdict["result"] == ("refuted" if falsified else "verified")
    assert not falsified or verdict["reason"].startswith(f"Clause {falsified[0]} (")


@pytest.mark.slow
@seeded
@given(st.binary(max_size=20) | st.text("pcnfv%[]-01 \n", max_size=20).map(str.encode), st.integers(0, 40))
def test_damaged_input_gets_a_verdict_and_never_crashes(check, noise, place):
    for verdict in (check(noise), check(b"1 2 3", FORMULA[:place] + noise + FORMULA[place:])):
        assert verdict["result"] in ("verified", "refuted", "inconclusive")
        assert verdict["reason"].encode()


@pytest.mark.parametrize(
    ("assignment", "formula", "result", "reason"),
    [
        (b"1 3", FORMULA, "verified", "all 2 clauses"),
        (b"1 3", lzma.compress(FORMULA), "verified", "all 2 clauses"),
        (b"1 3", b"c caf\xe9\np cnf 3 1\n1 2", "verified", "all 1 clauses"),
        (b"-1 2 3", FORMULA, "refuted", "Clause 1 (1 -2) on line 3 is falsified."),
        (b"1 -2", FORMULA, "refuted", "variable 3 has no value"),
        (b"1 -1 2 -2 3 -3", FORMULA, "refuted", "variable 1 both true and false"),
        (b"1 2 9", FORMULA, "refuted", "variable 9"),
        (b"1", b"p cnf 1 2\n1 0\n0\n", "refuted", "Clause 2 ()"),
        (b"", FORMULA, "inconclusive", "empty"),
        (b"s UNSATISFIABLE", FORMULA, "inconclusive", "UNSATISFIABLE"),
        (b"1\n1_0", FORMULA, "inconclusive", "'1_0' on line 2"),
        (b"[1, 0, 1]", FORMULA, "inconclusive", "bits"),
        (b"1 1 0", FORMULA, "inconclusive", "bits"),
        (b"[1, true]", FORMULA, "inconclusive", "only literals"),
        (b"1 2", b"1 2 0", "inconclusive", "header"),
        (b"1 2", b"p cnf 2 2\n1 2 0\n", "inconclusive", "has 1 clauses"),
        (b"1 2", b"p cnf 2 1\n1 3 0\n", "inconclusive", "variable 3 on line 2"),
        (b"1 2", gzip.compress(FORMULA, mtime=0)[:-12], "inconclusive", "cannot be read"),
    ],
)
def test_the_reason_names_the_cause(check, assignment, formula, result, reason):
    verdict = check(assignment, formula)
    assert verdict["result"] == result
    assert reason in verdict["reason"]
