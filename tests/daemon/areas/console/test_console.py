"""The console in a real Chromium. Set PINFOLD_TEST_SCREENSHOTS to a folder to keep a picture of each page."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.daemon import Daemon
from tests.support.guests import request, running
from tests.support.populated_tenant import CONFIG, HOSTILE, furnish

SHOWN = HOSTILE.partition("\x1b")[0]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(CONFIG, tcp=True) as own:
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
    for scheme in ("dark", "light") if (folder := os.environ.get("PINFOLD_TEST_SCREENSHOTS")) else ():
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True)


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(60):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("the keyboard never reached it")


@pytest.mark.slow
def test_a_wrong_token_is_refused_with_the_cause_and_signing_out_forgets_the_right_one(daemon, visit):
    expect(visit("pf_wrong").get_by_role("alert")).to_contain_text("does not know that token")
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
    expect(visit(daemon.token).get_by_role("region", name="Running")).to_contain_text("research")
    for run in holders:
        client.runs.cancel(run.id)
    expect(page.get_by_role("region", name="Queue")).to_contain_text("Nothing of yours waits")


@pytest.mark.slow
def test_a_run_is_found_by_filter_and_keyboard_and_what_its_guest_wrote_stays_text(owner, own, visit):
    page = visit(owner.link.token, "runs")
    expect(page.get_by_role("link", name=own.session)).to_be_visible()
    photograph(page, "runs")
    page.get_by_label("kind").select_option("check")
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
    page = visit(owner.link.token, "sessions")
    page.get_by_role("button", name=f"Start {own.agent}").click()
    expect(page.locator("dl")).to_contain_text("idle")
    tab_to(page, page.get_by_label("Prompt"))
    odd = "update('plan', entries=[None]); update('agent_message_chunk', content=None); send(method='session/update')"
    page.keyboard.insert_text(f"{odd}; say('got ' + ask(title={HOSTILE!r})['result']['outcome']['optionId'])")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text(SHOWN)
    photograph(page, "session")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_contain_text("got reject")
    expect(page.get_by_role("log")).to_contain_text("Turn ended: end_turn")
    page.get_by_role("button", name="Close the session").click()
    expect(page.get_by_label("Prompt")).to_be_hidden()


@pytest.mark.slow
def test_every_other_page_shows_its_records(owner, own, visit):
    page = visit(owner.link.token)
    for place, text in {
        "images": own.image[:30],
        "checkers": "labels / score",
        f"checkers/{own.implementation}": "one missing",
        f"verifications/{own.verification}": "sealed",
        "harnesses": own.profile,
        f"harnesses/{own.harness_conformance}": "Posture",
        "builds": own.build,
        f"builds/{own.build}": "COPY Dockerfile",
        "gates": "tally",
        f"gates/{own.gate}": SHOWN,
    }.items():
        page.evaluate("place => location.hash = place", place)
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("#trouble")).to_be_hidden()
        photograph(page, place.partition("/")[0] + "-one" * ("/" in place))
