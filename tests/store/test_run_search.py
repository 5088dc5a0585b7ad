import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest

from pinfold.protocols.api.runs import RunState, Verdict
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.limits import Kind, Shape
from pinfold.protocols.problems import Problem
from pinfold.store import retention, run_search, runs, seals
from pinfold.store.db import Db
from pinfold.store.run_search import Filter
from pinfold.store.runs import Report, RunRecord
from pinfold.store.schema import MIGRATIONS, migrate

SHAPE = Shape("basic", 0.25, 1024, 4000)


def at(number):
    return f"2030-01-01T00:00:00.{number:06}Z"


def connect(path):
    db = sqlite3.connect(path, factory=Db)
    db.row_factory, db.now = sqlite3.Row, at(999_999)
    db.execute("PRAGMA foreign_keys = ON")
    return closing(db)


@pytest.fixture
def db(tmp_path):
    migrate(tmp_path / "db")
    with connect(tmp_path / "db") as db:
        for name in ("a", "b"):
            db.insert("tenants", name=name, created_at="")
        db.insert("jobs", id="job", tenant="a", workflow="gate", created_at="", spec="")
        seals.create(db, "a", "seal")
        yield db


def add(db, run_id, time, ending=None, tenant="a", kind=Kind.COMMAND, **more):
    run = RunRecord(run_id, tenant, kind, "driver", "image", "runner", SHAPE, "{}", at(time), **more)
    runs.add(db, run)
    if ending:
        runs.finish(db, run, RunState.FINISHED, Report(Exit(ending)))
    return runs.get(db, tenant, run_id)


def pages(db, limit, **wanted):
    found, cursor = [], None
    while cursor or not found:
        page, cursor = runs.page(db, "a", cursor, limit, Filter(**wanted))
        found.append(([run.id for run in page], cursor))
    return found


def ids(db, limit=1000, **wanted):
    return [run_id for page, _ in pages(db, limit, **wanted) for run_id in page]


def test_every_mix_of_filters_gives_its_runs_once_and_newest_first(db):
    stored = [
        add(
            db,
            f"{('run', 'ses', 'cfx')[n % 3]}_{n}",
            n // 4,
            (None, Ending.EXITED, Ending.TIMEOUT, Ending.EXITED, Ending.EXITED)[n % 5],
            tenant="ab"[n % 13 == 0],
            kind=(Kind.COMMAND, Kind.SESSION, Kind.CHECK)[n % 3],
            labels={"half": str(n % 2), "seventh": str(n % 7)},
            job="job" if n % 4 == 1 else None,
            seal="seal" if n % 11 == 1 else None,
        )
        for n in range(200)
    ]
    stored.sort(key=lambda run: (run.created_at, run.id), reverse=True)
    parts = [
        ("kind", Kind.CHECK, lambda run: run.kind is Kind.CHECK),
        ("state", RunState.QUEUED, lambda run: not run.report),
        ("state", RunState.FINISHED, lambda run: run.report),
        ("job", "job", lambda run: run.job),
        ("ending", Ending.EXITED, lambda r: r.report and r.report.exit.ending == "exited" and not r.seal),
        ("labels", [("half", "1")], lambda run: run.labels["half"] == "1"),
        ("labels", [("half", "1"), ("seventh", "3")], lambda r: r.labels == {"half": "1", "seventh": "3"}),
        ("since", at(10), lambda run: run.created_at >= at(10)),
        ("until", at(40), lambda run: run.created_at < at(40)),
    ]
    for mix in (mix for count in range(4) for mix in itertools.combinations(parts, count)):
        wanted = {name: value for name, value, _ in mix}
        if len(wanted) == len(mix):
            expected = [r.id for r in stored if r.tenant == "a" and all(test(r) for _, _, test in mix)]
            assert ids(db, 7, **wanted) == expected, wanted


def test_no_page_or_cursor_tells_how_or_when_a_sealed_run_ended(db):
    def seen(ending, finished_at):
        db.run("DELETE FROM runs")
        add(db, "run_1", 1, Ending.TIMEOUT)
        db.now = at(finished_at)
        add(db, "run_2", 2, ending, seal="seal")
        add(db, "run_3", 3, Ending.TIMEOUT)
        filters = [{"ending": each} for each in Ending] + [{}, {"since": at(5)}, {"until": at(5)}]
        return [pages(db, 1, **wanted) for wanted in filters]

    assert seen(Ending.EXITED, 4) == seen(Ending.TIMEOUT, 9)
    seals.release(db, "a", "seal")
    assert ids(db, ending=Ending.TIMEOUT) == ["run_3", "run_2", "run_1"]


def test_a_page_does_not_read_the_runs_that_it_leaves_out(db, monkeypatch):
    monkeypatch.setattr(run_search, "SAMPLE", 10)
    add(db, "run_rare", 0, Ending.TIMEOUT, kind=Kind.CHECK, job="job", labels={"all": "", "rare": ""})
    add(db, "run_queued", 1, labels={"all": ""})
    for number in range(2, 2000):
        add(db, f"run_{number}", number, Ending.EXITED, labels={"all": ""})
    narrow = [
        {"kind": Kind.CHECK},
        {"state": RunState.QUEUED},
        {"job": "job"},
        {"ending": Ending.TIMEOUT},
        {"until": at(1)},
        {"since": at(1999)},
    ]
    asks = [
        *((None, wanted) for wanted in narrow),
        *((None, wanted | {"labels": [("all", "")]}) for wanted in narrow),
        (None, {"labels": [("all", ""), ("rare", "")], "state": RunState.FINISHED}),
        *((cursor, {"labels": [("all", "")]}) for cursor in (None, f"{at(5)}~run_5")),
        *((cursor, {"state": RunState.FINISHED}) for cursor in (None, f"{at(5)}~run_5")),
        *((cursor, {}) for cursor in (None, f"{at(5)}~run_5")),
    ]
    steps = []
    db.set_progress_handler(lambda: steps.append(1), 1)
    for cursor, wanted in asks:
        steps.clear()
        assert runs.page(db, "a", cursor, 1, Filter(**wanted))[0], wanted
        assert len(steps) < 2000, wanted


@pytest.mark.parametrize("cursor", ["ses_019b76daa80012345678901234567890", "", "~", f"{at(1)}~"])
def test_a_cursor_of_the_old_order_or_of_none_is_refused(db, cursor):
    with pytest.raises(Problem, match="List again from the first page") as refusal:
        runs.page(db, "a", cursor, 1, Filter())
    assert refusal.value.code == "invalid_cursor"


def test_labels_are_charged_for_and_go_with_their_run(db):
    add(db, "run_1", 1, Ending.EXITED)
    add(db, "run_2", 2, Ending.EXITED, labels={"key": "value"})
    plain, labelled = (row[0] for row in db.all("SELECT charged FROM runs ORDER BY id"))
    assert labelled - plain == len("keyvalue")
    assert retention.old_runs(db, "3000", 10) == 2
    assert db.all("SELECT * FROM run_labels") == []


def test_the_upgrade_fills_in_commands_and_endings_and_passes_over_damage(tmp_path):
    older = shutil.copytree(MIGRATIONS, tmp_path / "older")
    for script in older.glob("*.sql"):
        if script.name >= "0011":
            script.unlink()
    migrate(tmp_path / "db", older)
    rows = {
        "whole": ("command", '{"command": ["echo", "é \\"x\\""]}', '{"exit": {"ending": "timeout"}}'),
        "the image's own": ("command", '{"command": null}', None),
        "of another driver": ("session", '{"command": ["secret"]}', None),
        "damaged": ("command", "{", "{"),
    }
    blank = dict.fromkeys(("kind", "priority", "image", "runner", "shape", "max_attempts", "created_at"), "")
    with connect(tmp_path / "db") as db, db:
        db.insert("tenants", name="a", created_at="")
        for name, (driver, spec, report) in rows.items():
            db.insert(
                "runs", **blank, id=name, tenant="a", state="queued", driver=driver, spec=spec, report=report
            )
    migrate(tmp_path / "db")
    with connect(tmp_path / "db") as db:
        filled = db.all("SELECT id, command, ending FROM runs WHERE coalesce(command, ending) IS NOT NULL")
    assert list(map(tuple, filled)) == [("whole", '["echo","é \\"x\\""]', "timeout")]


@pytest.mark.parametrize(("limit", "page_bytes"), [(1, 9999), (2, 9999), (4, 9999), (50, 9999), (50, 1)])
def test_a_list_of_sessions_as_shown_has_sandboxes_too_in_one_order(db, monkeypatch, limit, page_bytes):
    monkeypatch.setattr("pinfold.store.db.MAX_PAGE_BYTES", page_bytes)
    kinds = [Kind.SESSION, Kind.SANDBOX, Kind.SANDBOX, Kind.COMMAND, Kind.SANDBOX, Kind.SESSION]
    for number, kind in enumerate(kinds):
        add(db, f"run{number}", number // 2, kind=kind)
    found, cursor = [], None
    while cursor or not found:
        page, cursor = runs.page_as_shown(db, "a", cursor, limit, Filter(kind=Kind.SESSION))
        assert 0 < len(page) <= limit
        found += [run.id for run in page]
    assert found == ["run5", "run4", "run2", "run1", "run0"]
    assert {run.kind for run in runs.page(db, "a", None, 50, Filter(kind=Kind.SESSION))[0]} == {Kind.SESSION}


def test_a_result_is_the_verdicts_or_else_the_exits_and_a_seal_lets_only_the_verdicts_through(db):
    def finished(run_id, exit, result=None, **more):
        report = Report(exit, verdict=result and Verdict(result=result))
        runs.finish(db, add(db, run_id, 0, **more), RunState.FINISHED, report)

    zero, one = Exit(Ending.EXITED, exit_code=0), Exit(Ending.EXITED, exit_code=1)
    finished("zero", zero)
    finished("one", one)
    finished("late", Exit(Ending.TIMEOUT))
    finished("cancelled", Exit(Ending.CANCELLED))
    finished("refuted", zero, "refuted")
    finished("sealed_zero", zero, seal="seal")
    finished("sealed_one", one, seal="seal")
    finished("sealed_verified", one, "verified", seal="seal")
    add(db, "queued", 0)
    assert set(ids(db, result="passed")) == {"zero", "sealed_verified"}
    assert set(ids(db, result="failed")) == {"one", "late", "refuted"}
    assert ids(db, result="refuted") == ["refuted"]


def test_text_is_found_in_a_command_or_a_label_among_only_the_newest_runs(db, monkeypatch):
    add(db, "old", 0, command=["echo", "100%"])
    add(db, "said", 1, command=["echo", "100%"])
    add(db, "labelled", 2, labels={"team": "Red"})
    add(db, "other", 3, command=["echo", "1000"])
    assert ids(db, limit=1, text="ECHO 100%") == ["said", "old"]
    assert ids(db, text="team=red") == ["labelled"]
    monkeypatch.setattr(run_search, "MAX_SEARCHED", 3)
    assert ids(db, text="100%") == ["said"]
    assert ids(db, text="100%", until=at(1)) == ["old"]
