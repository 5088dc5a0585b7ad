from pinfold.protocols.gate.proof import Row, Trial, prove


def trial(name, *rounds, touched=False):
    checks = [
        {
            "round": number,
            "status": "error" if not tests else "failed" if "failed" in tests.values() else "passed",
            "tests": [{"name": test, "status": status} for test, status in tests.items()],
        }
        for number, tests in enumerate(rounds, 1)
    ]
    result = "pass" if not touched and all(check["status"] == "passed" for check in checks) else "fail"
    return Trial(name, {"round": 2, "checks": checks, "harnessTouched": touched, "result": result})


OLD, GOOD, BAD = {"old": "passed"}, {"a": "passed"}, {"a": "failed"}


def test_sound_checks_have_no_flaw_though_the_base_solves_earlier_rounds():
    proof = prove(trial("base", OLD, BAD), trial("ref", OLD, GOOD), [trial("x", OLD, {"b": "failed"})])
    assert proof.flaws == []
    assert "'old' of round 1 passes on the base" in proof.notes[0]
    assert proof.rows[2:] == [
        Row(2, None, ["failed", "passed", "failed"]),
        Row(2, "a", ["failed", "passed", None]),
        Row(2, "b", [None, None, "failed"]),
    ]


def test_every_kind_of_flaw_is_pointed_out():
    broken = [trial("lives", OLD, GOOD), trial("uninstallable", {}, {})]
    proof = prove(trial("base", OLD, GOOD), trial("ref", OLD, BAD, touched=True), broken)
    expected = ["tests nothing", "changes the checks", "not pass round 2", "'lives' survives", "never tested"]
    assert all(part in flaw for part, flaw in zip(expected, proof.flaws, strict=True))


def test_a_round_without_a_check_is_not_proven_by_the_earlier_ones():
    assert prove(trial("base", OLD), trial("ref", OLD), []).flaws == ["the base has no check for round 2"]
