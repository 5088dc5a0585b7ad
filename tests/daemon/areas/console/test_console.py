"""The console in a real Chromium. Set PINFOLD_TEST_SCREENSHOTS to a folder to keep a picture of each page."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.agents import Talk
from tests.support.daemon import Daemon
from tests.support.guests import LITE, request, running
from tests.support.nats import free_addresses
from tests.support.people import colleague
from tests.support.populated_tenant import CONFIG, HOSTILE, LABELS, furnish, gate_request

SHOWN = HOSTILE.partition("\x1b")[0]
TOO_WIDE = """[...document.querySelectorAll("html, section")]
    .filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(f'{CONFIG}[fleet]\nlisten = "{free_addresses(1)[0]}"', tcp=True) as own:
        yield own.start()


@pytest.fixture(scope="module")
def owner(daemon):
    return daemon.tenant("research")


@pytest.fixture(scope="module")
def own(owner):
    return furnish(owner)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        # No name resolves, so the browser's own services reach nothing.
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def visit(daemon, browser):
    """Sign in by keyboard and open a page. Any script error, dialog or request to elsewhere fails the test."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 860}), []
    context.on("dialog", lambda dialog: faults.append(dialog.message))
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    context.on("request", lambda asked: daemon.url not in asked.url and faults.append(asked.url))

    def visit(token, place=""):
        page = context.new_page()
        page.goto(f"{daemon.url}/#{place}")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.insert_text(f" {token}\n")
        page.keyboard.press("Enter")
        return page

    yield visit
    context.close()
    assert faults == []


def photograph(page, name):
    """Also checks that the page fits a phone."""
    folder = os.environ.get("PINFOLD_TEST_SCREENSHOTS")
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 860})
        assert page.evaluate(TOO_WIDE) == [], name
        for scheme in ("dark", "light") if folder else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def go(page, place):
    page.evaluate("place => location.hash = place", place)


def confirm(within, name):
    button(within, name).click()
    button(within, f"Yes, {name.lower()}").click()


def fill_in(page, title, submit, **fields):
    page.get_by_text(title, exact=True).click()
    form = page.locator("details", has_text=title)
    for name, value in fields.items():
        form.locator(f"[name={name}]").fill(value)
    button(form, submit).click()


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(60):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("the keyboard never reached it")


@pytest.mark.slow
def test_a_wrong_token_is_refused_with_the_cause_and_signing_out_forgets_the_right_one(daemon, visit):
    expect(visit("pf_wrong").get_by_role("alert")).to_contain_text("Check that you copied")
    page = visit(daemon.token)
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.slow
def test_the_browser_refuses_to_parse_any_string_as_html(daemon, browser):
    with browser.new_page() as page:
        page.goto(daemon.url)
        assert (
            page.evaluate(
                "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
            )
            == "TypeError"
        )


@pytest.mark.slow
def test_light_and_dark_follow_the_system(daemon, visit):
    page, colours = visit(daemon.token), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(245, 246, 247)", "rgb(18, 22, 25)"]


@pytest.mark.slow
def test_the_overview_shows_leases_and_why_the_queue_waits_and_only_an_operator_sees_other_tenants(
    daemon, own, visit
):
    client = daemon.tenant("contest", max_leases=2)
    client.runs.submit_batch([request(f"sleep 0.{n}") for n in range(1, 7)], wait=60)
    holders = [running(client) for _ in range(2)]
    waiting = client.runs.submit(request("true"))
    page = visit(client.link.token)
    expect(page.get_by_role("region", name="Queue")).to_contain_text(waiting.waiting_for.detail)
    expect(page.get_by_role("region", name="Running")).to_contain_text(holders[0].id)
    expect(page.locator(".timeline rect")).to_have_count(8)
    expect(page.locator("main")).not_to_contain_text("research")
    photograph(page, "overview")
    urgent = client.runs.submit(request("true", priority=5, limits=LITE))
    operator = visit(daemon.token)
    expect(region(operator, "Running")).to_contain_text(re.compile("researchsandbox.*local"))
    rows = region(operator, "Queue").locator("tbody tr")
    expect(rows).to_contain_text([urgent.id, waiting.id])
    expect(rows.first).to_contain_text("contest")
    expect(rows.first).to_contain_text(waiting.waiting_for.detail)
    for run in holders:
        client.runs.cancel(run.id)
    expect(page.get_by_role("region", name="Queue")).to_contain_text("Nothing of yours waits")


@pytest.mark.slow
def test_a_run_is_found_by_filter_and_keyboard_and_what_its_guest_wrote_stays_text(owner, own, visit):
    page = visit(owner.link.token, "runs")
    expect(page.get_by_role("link", name=own.session)).to_be_visible()
    expect(
        page.locator("tr", has_text=own.sealed_run).get_by_role("link", name="verification")
    ).to_have_attribute("href", f"#verifications/{own.verification}")
    photograph(page, "runs")
    page.get_by_label("Kind").select_option("check")
    expect(page.get_by_role("link", name=own.session)).to_have_count(0)
    tab_to(page, page.get_by_role("link", name=own.run))
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_contain_text(SHOWN)
    expect(page.locator("dl")).to_contain_text(SHOWN)
    expect(page.get_by_role("region", name="Peak memory")).to_contain_text("of 1 GB")
    expect(page.get_by_role("region", name="Time")).to_contain_text("of 120 s")
    expect(page.locator("main img, main script")).to_have_count(0)
    photograph(page, "run")
    with page.expect_download() as saved:
        page.get_by_role("button", name="page.html").click()
    assert (saved.value.suggested_filename, saved.value.path().read_text()) == ("page.html", HOSTILE)


def test_a_log_is_live_and_a_run_can_be_cancelled(client, visit):
    run = running(client, "n=0; while :; do echo line $((n += 1)); sleep 0.1; done", labels={"a": "<b>"})
    page = visit(client.link.token, f"runs/{run.id}")
    expect(page.locator("dl")).to_contain_text('sh -c "echo started; n=0;')
    expect(page.locator("dl")).to_contain_text('a="<b>"')
    expect(page.get_by_role("log")).to_contain_text("started")
    expect(page.get_by_role("log")).to_contain_text(f"line {len(client.runs.log(run.id).splitlines()) + 3}")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("dl")).to_contain_text("cancelled")


@pytest.mark.slow
def test_sealed_output_stays_sealed_and_another_tenant_sees_nothing(client, owner, own, visit):
    page = visit(owner.link.token, f"runs/{own.sealed_run}")
    expect(page.locator("dl")).to_contain_text("withheld until label release")
    expect(page.get_by_role("log")).to_be_hidden()
    expect(page.locator("dt", has_text="Reason")).to_have_count(0)
    expect(visit(client.link.token, f"runs/{own.run}").get_by_role("alert")).to_contain_text(
        "There is no run"
    )


@pytest.mark.slow
def test_a_session_is_prompted_and_its_question_answered_by_keyboard(owner, own, visit):
    page, before = visit(owner.link.token, "sessions"), len(owner.sessions.list().items)
    button(page, f"Start {own.agent}").dblclick(delay=100)
    expect(page.locator("dl")).to_contain_text("idle")
    assert len(owner.sessions.list().items) == before + 1
    tab_to(page, page.get_by_label("Prompt"))
    odd = "update('plan', entries=[None]); update('agent_message_chunk', content=None); send(method='session/update')"
    page.keyboard.insert_text(f"{odd}; say('got ' + ask(title={HOSTILE!r})['result']['outcome']['optionId'])")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text(SHOWN)
    photograph(page, "session")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_contain_text("got reject")
    expect(page.get_by_role("log")).to_contain_text("The turn ended.")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator(".said.user")).to_have_count(1)
    page.get_by_role("button", name="Close the session").click()
    expect(page.get_by_label("Prompt")).to_be_hidden()


@pytest.mark.slow
def test_every_other_page_shows_its_records(owner, own, visit):
    page = visit(owner.link.token)
    for place, text in {
        "images": own.image[:30],
        "checkers": "format, score",
        "contracts/labels": "Release the labels",
        "sandboxes": own.sandbox,
        "sessions": own.session,
        "secrets": own.secret,
        f"checkers/{own.implementation}": "one missing",
        f"verifications/{own.verification}": re.compile(r"predictions: p\.json.*sealed", re.DOTALL),
        "harnesses": own.profile,
        f"harnesses/{own.harness_conformance}": "Posture",
        "builds": own.build,
        f"builds/{own.build}": "COPY Dockerfile",
        "gates": "tally",
        f"gates/{own.gate}": SHOWN,
    }.items():
        go(page, place)
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("#trouble")).to_be_hidden()
        photograph(page, place.partition("/")[0] + "-one" * ("/" in place))


@pytest.mark.slow
def test_a_page_and_its_filter_survive_back_and_reload_and_a_failed_run_is_found_among_many(daemon, visit):
    client = daemon.tenant(max_leases=1)
    failed = client.runs.submit(
        request(f"echo needle {'x' * 99}; kill -SEGV $$", labels={"team": "red"}), wait=60
    )
    passed = client.runs.submit(request("true", labels={"team": "red"}), wait=60)
    holder = running(client)
    queued = client.runs.submit_batch([request(f"echo {n}", labels={"n": "x"}) for n in range(200)]).runs
    page = visit(client.link.token, "runs")
    rows = page.locator("tbody tr")
    page.get_by_label("State").select_option("queued")
    for number in range(2, 6):
        expect(page.locator("[aria-busy=true], [aria-disabled=true]")).to_have_count(0)
        button(page, "Older").dblclick(delay=100)
        expect(page.get_by_text(f"Page {number}")).to_be_visible()
        expect(rows.first).to_be_in_viewport()
    newest_first = sorted(queued, key=lambda run: (run.created_at, run.id), reverse=True)
    page.get_by_role("link", name=newest_first[100].id).click()
    expect(page.locator("dl")).to_contain_text("Waits for")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(rows.first).to_contain_text(newest_first[100].id)
        expect(page.get_by_label("State")).to_have_value("queued")

    for field, text, found in (("Search", "ECHO need", [failed]), ("Labels", "team=red", [passed, failed])):
        go(page, "runs")
        expect(page.get_by_label("Search")).to_have_value("")
        page.get_by_label(field, exact=True).fill(text)
        page.keyboard.press("Enter")
        expect(rows).to_contain_text([run.id for run in found])
        expect(rows).to_have_count(len(found))
    go(page, "runs?result=failed")
    expect(rows).to_have_text([re.compile("echo needle.*team=red.*killed by signal 11")])
    photograph(page, "failed-runs")
    client.runs.cancel_labelled({"n": "x"})
    client.runs.cancel(holder.id)


@pytest.mark.slow
def test_a_selection_and_the_elements_under_the_pointer_outlast_updates(client, visit):
    run = running(client)
    page = visit(client.link.token)
    row = region(page, "Running").locator("tbody tr")
    link = row.get_by_role("link").element_handle()
    link.select_text()
    expect(row).not_to_have_text(row.text_content())
    assert page.evaluate("String(getSelection())") == run.id
    link.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(run.id)


@pytest.mark.slow
def test_links_in_more_tabs_than_the_browser_has_connections_arrive_signed_in_and_stay_live(client, visit):
    run, first, pages = running(client), visit(client.link.token, "runs"), []
    for how in [{"button": "middle"}] + [{"modifiers": ["Control"]}] * 5:
        with first.context.expect_page() as opened:
            first.get_by_role("link", name=run.id).click(**how)
        pages.append(opened.value)
        expect(pages[-1].get_by_role("log")).to_contain_text("started")
    button(pages[0], "Cancel").click()
    for page in pages:
        expect(page.locator("dl")).to_contain_text("cancelled")
    button(first, "Sign out").click()
    expect(pages[-1].get_by_label("Token")).to_be_visible()


@pytest.mark.slow
def test_a_request_shows_what_would_be_written_with_its_buttons_in_view_and_a_tool_shows_its_result(
    owner, own, visit
):
    talk = Talk(owner, own.agent)
    page = visit(owner.link.token, f"sessions/{talk.id}")
    talk.start("""
change = {"type": "diff", "path": "a.py", "oldText": "same\\n-- old", "newText": "same\\n" + "new\\n" * 500}
update("tool_call", toolCallId="t", title="Edit a.py", content=[change])
ask(title="cat \\u202etxt.exe\\x1b", rawInput={"content": "written"})
done = {"type": "content", "content": {"type": "text", "text": "3 lines changed"}}
update("tool_call_update", toolCallId="t", status="completed", content=[done])
ask("second", title="Another" + " " * 5000 + "; its end")
""")
    asking = region(page, "The agent asks for permission")
    expect(asking.get_by_role("status")).to_have_text(r"cat \u{202E}txt.exe\u{1B}")
    expect(asking.locator("pre")).to_contain_text([re.compile(r"a.py\n--- old\n\+new"), "written"])
    expect(asking.locator(".bad")).to_have_text("--- old\n")
    expect(button(page, "allow")).to_be_in_viewport()
    photograph(page, "permission")
    button(page, "allow").dblclick(delay=300)
    expect(page.locator(".tool")).to_have_text(re.compile("Edit a.py completed.*3 lines changed"))
    expect(asking).to_contain_text("Another ; its end")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_label("Prompt").fill("Half a thought")
    page.get_by_role("link", name="Changes").click()
    expect(region(page, "Changes")).to_be_visible()
    expect(page.locator("dl")).to_contain_text("waits for an answer")
    page.go_back()
    expect(page.get_by_label("Prompt")).to_have_value("Half a thought")
    talk.close()


@pytest.mark.slow
def test_a_session_is_resumed_its_changes_are_read_and_it_is_deleted(owner, own, visit):
    talk = Talk(owner, own.agent)
    talk.turn("open('notes.txt', 'w').write('a new line'); open('a.bin', 'wb').write(bytes(99))")
    talk.close()
    page = visit(owner.link.token, f"sessions/{talk.id}")
    button(page, "Resume").click()
    expect(page.locator("dl")).to_contain_text("the agent's memory did not")
    page.get_by_role("link", name="Changes").click()
    expect(region(page, "Changes").locator(".good")).to_have_text("+a new line\n")
    expect(region(page, "Changes")).to_contain_text(re.compile(r"a.bin\n.*\nIt is not text.\ndiff"))
    photograph(page, "changes")
    page.get_by_role("link", name=talk.id).click()
    button(page, "Resume").click()
    expect(page.locator(".warning")).to_contain_text("A later session")
    page.go_back()
    button(page, "Close the session").click()
    confirm(page, "Delete")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sessions")
    assert owner.sessions.get(talk.id).resumed_by is None


@pytest.mark.slow
def test_commands_are_run_as_steps_and_a_refusal_clears_with_the_next_try(client, visit):
    page = visit(client.link.token, "runs")
    fill_in(
        page, "Run a command", "Run", commands="cat\necho oh no >&2; exit 3", stdin="given", labels="oops"
    )
    expect(page.get_by_role("alert")).to_contain_text("KEY=VALUE")
    photograph(page, "new-run")
    page.get_by_label("Labels for the run").fill("é=1")
    page.get_by_label("Memory in MB").fill("999999")
    button(page, "Run").click()
    expect(page.get_by_role("alert")).to_contain_text("Memory in MB: must be at most 12288.")
    expect(page.get_by_role("alert")).to_contain_text("Labels for the run: a key must be up to 63 letters")
    page.get_by_label("Memory in MB").fill("")
    page.get_by_label("Labels for the run").fill("from=console")
    button(page, "Run").click()
    expect(region(page, "Steps").locator("tbody tr")).to_contain_text(
        [re.compile("exit 0.*given"), re.compile("exit 3.*oh no")]
    )
    expect(page.locator("dl")).to_contain_text("Step “echo oh no >&2; exit 3” did not pass: exit 3.")
    expect(page.get_by_role("alert")).to_have_count(0)
    photograph(page, "steps")
    go(page, "usage")
    expect(region(page, "Runs")).to_contain_text("1 in 30 days")
    photograph(page, "usage")
    go(page, f"runs/{client.runs.submit(request('true', outputs=['report.txt']), wait=60).id}")
    expect(region(page, "Outputs that were not kept")).to_contain_text("report.txt")


@pytest.mark.slow
def test_a_sandbox_has_a_terminal_that_outlasts_a_reload_and_files(client, visit, tmp_path):
    page = visit(client.link.token, "sandboxes")
    fill_in(page, "Make a sandbox", "Make it", memory_mb="128")
    button(page, "Open a shell").click()
    expect(page.get_by_label("Terminal input")).to_be_focused()
    page.keyboard.type("word=h$((1 + 2))ron; echo $word | tee note\n")
    expect(page.locator(".xterm-rows")).to_contain_text("h3ron")
    page.reload()
    expect(page.locator(".xterm-rows")).to_contain_text("h3ron")
    page.keyboard.type("touch $(seq 60); ln -s gone link; sh -c 'echo a$0; exec sleep 600' sleep\n")
    expect(page.locator(".xterm-rows")).to_contain_text("asleep")
    button(page, "Send Ctrl-C").click()
    expect(page.locator(".xterm-rows")).to_contain_text("^C")
    page.get_by_label("Terminal input").press_sequentially("echo still $word; exit\n")
    expect(page.locator(".xterm-rows")).to_contain_text("still h3ron")
    expect(page.get_by_role("status")).to_have_text("The shell has ended.")
    photograph(page, "terminal")

    page.get_by_role("link", name="Files").click()
    page.get_by_role("link", name="note").click()
    expect(region(page, "/workspace/note")).to_contain_text("h3ron")
    expect(region(page, "/workspace/note")).to_be_in_viewport()
    expect(page.locator("tr", has_text="link → gone").get_by_role("button")).to_have_text(["Delete"])
    (chosen := tmp_path / "my file #1.txt").write_text("uploaded")
    page.locator("[type=file]").set_input_files(chosen)
    button(page, "Upload").click()
    page.get_by_role("link", name=chosen.name).click()
    expect(region(page, f"/workspace/{chosen.name}")).to_contain_text("uploaded")
    photograph(page, "files")
    confirm(page, "Remove")
    expect(page.locator("dl")).to_contain_text("ended")


@pytest.mark.slow
def test_a_running_gate_shows_its_progress_and_a_cancelled_one_is_no_error(client, visit):
    gate = client.gates.submit(gate_request(client, "sleep 600"))
    page = visit(client.link.token, f"gates/{gate.id}")
    expect(region(page, "Progress").locator("tr", has_text="round 1")).to_contain_text("running")
    photograph(page, "gate-running")
    button(page, "Cancel").click()
    expect(page.locator("dl .badge")).to_have_text("cancelled")
    expect(page.locator("dl .bad")).to_have_count(0)


@pytest.mark.slow
def test_a_cancelled_conformance_test_is_no_error(client, visit):
    release = client.releases.create({"image": "builtin:python", "entrypoint": "sleep", "args": ["600"]})
    client.profiles.create({"name": "silent", "release": release.id})
    page = visit(client.link.token, f"harnesses/{client.profiles.verify({'profile': 'silent'}).id}")
    button(page, "Cancel").click()
    expect(page.locator("dl .badge")).to_have_text("cancelled")


@pytest.mark.slow
def test_an_operator_manages_tenants_tokens_and_workers_and_a_reader_is_offered_none_of_it(daemon, visit):
    page = visit(daemon.token, "tenants")
    fill_in(page, "Add a tenant", "Add it", name="acme")
    writer = visit(page.locator(".once").text_content(), "secrets")
    fill_in(writer, "Set a secret", "Set it", name="key", value="private")
    expect(writer.locator("tbody")).to_contain_text("key")
    alice = colleague(daemon, daemon.client(page.locator(".once").text_content()), "alice")
    alice.secrets.set("hers", "private")
    limited = visit(alice.link.token, "secrets")
    expect(limited.locator("tr", has_text="hers").get_by_role("button")).to_have_text("Remove")
    expect(limited.locator("tr", has_text="key").get_by_role("button")).to_have_count(0)
    expect(region(page, "What operators did")).to_contain_text("name=acme")
    photograph(page, "tenants")
    page.get_by_role("link", name="acme").click()
    fill_in(page, "Change its share and quotas", "Save", max_leases="3")
    expect(page.locator("dl")).to_contain_text("Runs at once3")
    page.locator("[name=scopes]").evaluate("field => field.value = 'Read'")
    fill_in(page, "Make a token", "Make it", name="viewer")
    reader = visit(page.locator(".once").text_content(), "secrets")
    photograph(page, "tenant")
    expect(reader.locator("tbody")).to_contain_text("key")
    expect(reader.locator("main button, main summary, a[href='#tenants'], a[href='#workers']")).to_have_count(
        0
    )
    confirm(page.locator("tr", has_text="viewer"), "Revoke")
    expect(reader.get_by_role("alert")).to_contain_text("revoked")

    go(page, "workers")
    fill_in(page, "Add a worker", "Add it", name="second")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith("pinfold-join-")
    button(page, "Drain").click()
    expect(button(page, "Take work again")).to_be_visible()
    photograph(page, "workers")
    confirm(page, "Remove")
    expect(page.locator("main")).to_contain_text("There is none")


# The last two change what the others look at.


@pytest.mark.slow
def test_releasing_labels_opens_a_sealed_log_and_a_later_score_is_marked_in_its_own_contracts_ranking(
    owner, own, visit
):
    def submit(contract, file):
        answer = {"role": "predictions", "filename": "p.json", "text": (LABELS / file).read_text()}
        return owner.verifications.submit({"contract": contract, "artifacts": [answer]}, wait=120)

    other = owner.contracts.upload(
        own.package | {"contract": own.package["contract"] | {"name": "other"}}, wait=120
    )
    submit(other.id, "reference/labels.json")
    sealed, page = visit(owner.link.token, f"runs/{own.sealed_run}"), visit(owner.link.token, "contracts")
    expect(sealed.locator("dl")).to_contain_text("withheld")
    page.get_by_role("link", name="labels").click()
    confirm(page, "Release the labels")
    expect(sealed.get_by_role("log")).to_contain_text("b.png: expected heron")
    submit(own.contract, "reference/labels.json")
    rows = region(page, "Ranking").locator("tbody tr")
    expect(rows).to_have_text(
        [re.compile(r"^1the organiser0\.5(?! late)"), re.compile("^the organiser1 late")]
    )
    photograph(page, "ranking")
    go(page, "contracts/other")
    expect(rows).to_have_text([re.compile("^1the organiser1(?! late)")])


@pytest.mark.slow
def test_a_page_arrives_once_the_daemon_is_back_and_a_session_that_its_stop_ended_is_lost(
    daemon, owner, own, visit
):
    page = visit(owner.link.token, "images")
    expect(page.locator("tbody")).to_be_visible()
    assert daemon.stop() == 0
    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    daemon.start()
    expect(page.locator("tr", has_text=own.session).locator(".badge")).to_have_text("lost")
    expect(page.get_by_role("alert")).to_have_count(0)
    go(page, f"sessions/{own.session}")
    expect(page.locator("dl .bad")).to_have_text("lost")
