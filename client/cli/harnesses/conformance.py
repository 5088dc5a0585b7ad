"""Waiting for conformance, and printing its findings."""

from typing import Annotated, Any, NoReturn

import typer

from pinfold.cli import terminal
from pinfold.cli.harnesses.releases import given
from pinfold.client import Client
from pinfold.protocols.api.harnesses import Conformance, Findings, Profile
from pinfold.protocols.problems import Problem

Sandbox = Annotated[str | None, typer.Option("--sandbox", metavar="SHAPE", help="The sandbox's size.")]
Route = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="ROUTE",
        help="The model route to test with. By default, a scripted model that needs no key.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", help="The time limit for each step of conformance."),
]

POLL_SECONDS = 2


def about(profile: Profile) -> dict[str, Any]:
    """Return the fields that name this exact version of a profile, so that a later update cannot take its place."""
    return {"profile": profile.id, "version": profile.version}


def wait(client: Client, conformance: Conformance) -> Conformance:
    text = f"Running conformance {conformance.id}"
    with terminal.progress(text) as say:
        while (
            conformance := client.profiles.conformance(conformance.id, wait=POLL_SECONDS)
        ).state == "running":
            reasons = (run.waiting_for for run in client.runs.list(job=conformance.id).items)
            say(next((f"{text}: queued. {reason.detail}" for reason in reasons if reason), text))
    return conformance


def verify(client: Client, profile: Profile, sandbox: str | None, model: str | None) -> Conformance:
    return wait(client, client.profiles.verify(about(profile) | given(shape=sandbox, model=model)))


def show_findings(findings: Findings) -> None:
    rules = [(rule.name, "passed" if rule.passed else "FAILED", rule.detail or "") for rule in findings.rules]
    terminal.print_table(("rule", "result", ""), rules)
    if findings.capabilities:
        print()
        terminal.print_table(
            ("capability", "declared", "realized", ""),
            [
                (c.name, "yes" if c.declared else "no", "yes" if c.realized else "no", c.detail or "")
                for c in findings.capabilities
            ],
        )
    if findings.stderr:
        print(f"\nThe end of its stderr:\n{terminal.safe(findings.stderr)}")
    print()


def show(conformance: Conformance) -> None:
    if findings := conformance.findings:
        show_findings(findings)
    terminal.print_facts(
        conformance=conformance.id,
        transcript=findings and f"pinfold session events {findings.session}",
        result=conformance.state,
    )


def conclude(conformance: Conformance) -> NoReturn:
    if conformance.error:
        raise Problem(502, conformance.error.code, f"Conformance could not run. {conformance.error.detail}")
    raise typer.Exit(1 if conformance.state == "failed" else 0)


def report(conformance: Conformance, as_json: bool) -> NoReturn:
    (terminal.print_json if as_json else show)(conformance)
    conclude(conformance)
