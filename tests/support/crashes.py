"""Killing a daemon at random moments under load."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pinfold import Client, Unreachable
from tests.support import leaks
from tests.support.daemon import eventually
from tests.support.guests import processes, request

MARKER = "60127"


def crash_under_load(daemon, rounds, random):
    """Asserts that nothing is lost, doubled or leaked. Gives the number of runs, and of lost attempts."""
    acknowledged, unanswered = {}, []
    script = f"sleep {MARKER} & echo $KEY; sleep 0.0$((1 + KEY % 9))"

    def submit(client, key):
        run = client.idempotent(str(key)).runs.submit(request(script, env={"KEY": str(key)}, retries=5))
        acknowledged[key] = run.id
        return run

    def load(keys):
        with Client(daemon.url, daemon.token) as client:
            for key in keys:
                try:
                    run = submit(client, key)
                except Unreachable:
                    return unanswered.append(key)
                with suppress(Unreachable):
                    client.runs.get(run.id, wait=0.02 * (key % 4))

    keys = iter(range(1, 10**9))
    for _ in range(rounds):
        with ThreadPoolExecutor(3) as pool:
            loads = [pool.submit(load, keys) for _ in range(3)]
            time.sleep(random.uniform(0, 0.6))
            daemon.kill()
        for each in loads:
            each.result()
        eventually(lambda: not processes(MARKER))
        daemon.start()

    with Client(daemon.url, daemon.token) as client:
        for key in unanswered:
            submit(client, key)
        lost = 0
        for key, run_id in acknowledged.items():
            run = client.runs.get(run_id, wait=600)
            endings = [attempt.ending for attempt in run.attempts]
            assert endings in (["lost"] * (len(endings) - 1) + ["exited"], ["lost"] * 6), run
            assert len({attempt.id for attempt in run.attempts}) == len(endings)
            assert [event.type for event in client.runs.events(run_id)].count("finished") == 1
            assert endings[-1] == "lost" or client.runs.log(run_id) == f"{key}\n".encode()
            lost += endings.count("lost")
        assert client.tokens.identity().tenant.usage.runs == len(acknowledged)
        assert client.runs.list(state="queued").items == client.host.leases().items == []
    assert daemon.reload("[scheduler]\nspare_sandboxes = 0")
    eventually(lambda: not any(leaks.sandboxes(daemon).values()))
    assert not processes(MARKER)
    return len(acknowledged), lost
