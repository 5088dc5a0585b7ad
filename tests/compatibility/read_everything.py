"""Reads all that a tenant owns with the `pinfold` on Python's path, and prints it as JSON, by each request's path.

It is written for the released client. PINFOLD_TOKEN is the tenant's, and the argument an operator's.
"""

import hashlib
import json
import sys
from collections.abc import Iterator

import httpx
from pydantic import BaseModel

import pinfold
from pinfold import Client, Problem

found, asked = {}, []
send = httpx.HTTPTransport.handle_request


def note_path(transport, request):
    asked.append(request.url.path)
    return send(transport, request)


def plain(reply):
    if isinstance(reply, BaseModel):
        return reply.model_dump(mode="json")
    if isinstance(reply, Iterator):
        parts = list(reply)
        return (
            list(map(plain, parts)) if parts and isinstance(parts[0], BaseModel) else plain(b"".join(parts))
        )
    return hashlib.sha256(reply).hexdigest()


def read(method, *arguments):
    reply = method(*arguments)
    shown = plain(reply)
    found[asked[-1]] = shown
    return reply


def items(method, *arguments):
    page = method(*arguments, limit=1000)
    found[asked[-1]] = plain(page)
    return page.items


def read_runs(client):
    for run in items(client.runs.list):
        read(client.runs.get, run.id)
        if run.state == "finished" and not run.sealed:
            read(client.runs.log, run.id)
            read(client.runs.events, run.id)
            if run.verdict and not run.job:
                read(client.verifications.run_receipt, run.id)
                for file in run.evidence:
                    read(client.runs.evidence, run.id, file.path)


def read_contracts(client):
    for contract in items(client.contracts.list):
        read(client.contracts.get, contract.id)
        read(client.contracts.brief, contract.id)
        items(client.contracts.participants, contract.id)
    for implementation in items(client.contracts.implementations):
        read(client.contracts.implementation, implementation.id)
        for conformance in implementation.conformance:
            read(client.contracts.conformance, conformance.id)
    for score in items(client.verifications.list):
        verification = read(client.verifications.get, score.id)
        if verification.state == "finished":
            read(client.verifications.events, score.id)
            for stage in (stage for stage in verification.stages if not stage.sealed):
                read(client.verifications.log, score.id, stage.stage_key)
                read(client.verifications.receipt, score.id, stage.stage_key)


def read_agents(client):
    for release in items(client.releases.list):
        read(client.releases.get, release.id)
    for profile in items(client.profiles.list):
        read(client.profiles.get, profile.name)
        items(client.profiles.revisions, profile.name)
        if profile.verified:
            read(client.profiles.evidence, profile.name)
    for conformance in items(client.profiles.conformances):
        read(client.profiles.conformance, conformance.id)
    for agent in items(client.agents.list):
        read(client.agents.get, agent.name)
    for session in items(client.sessions.list):
        read(client.sessions.get, session.id)
        if session.end:
            read(client.sessions.events, session.id)
            if session.end.reason == "closed" and not session.conformance:
                read(client.sessions.workspace, session.id)
                read(client.sessions.patch, session.id)
    read(client.agents.catalog)
    read(client.agents.usage)
    items(client.agents.model_calls)
    items(client.agents.tool_calls)


def read_gates_builds_and_images(client):
    for gate in items(client.gates.list):
        if read(client.gates.get, gate.id).outcome:
            read(client.gates.transcript, gate.id)
            read(client.gates.events, gate.id)
    for build in items(client.builds.list):
        if read(client.builds.get, build.id).finished_at:
            read(client.builds.log, build.id)
            read(client.builds.events, build.id)
    for image in items(client.images.list):
        read(client.images.get, image.image)
        if image.source in ("import", "build"):
            read(client.images.export, image.image)


def read_host(client, operator):
    for webhook in items(client.webhooks.list):
        items(client.webhooks.deliveries, webhook.id)
    for tenant in items(operator.tenants.list):
        read(operator.tenants.get, tenant.name)
    for method in (operator.tokens.list, operator.host.leases, operator.host.audit):
        items(method)
    for method in (client.tokens.identity, client.host.health, client.host.signing_key):
        read(method)
    read(operator.host.status)
    read(operator.host.metrics)


if __name__ == "__main__":
    httpx.HTTPTransport.handle_request = note_path
    with Client() as tenant, Client(token=sys.argv[1]) as admin:
        try:
            read_runs(tenant)
            read_contracts(tenant)
            read_agents(tenant)
            read_gates_builds_and_images(tenant)
            read_host(tenant, admin)
        except Problem as problem:
            sys.exit(f"GET {asked[-1]} failed as {problem.code}: {problem.detail}")
    json.dump({"client": pinfold.__file__, "replies": found}, sys.stdout)
