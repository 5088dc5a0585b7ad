"""Updates of many sessions at once, through the durable log to their readers, beside the last release."""

from contextlib import ExitStack

from bench.report import Row, p50
from bench.sessions import CONFIG, FLOOD, SESSIONS, turn_in_all
from tests.support import release
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon


def measure(quick: bool) -> list[Row]:
    count, config, talks = 500 if quick else 2000, CONFIG.partition("[models")[0], {}
    with ExitStack() as stack:
        for options in ({}, {"env": release.environment(), "fresh": True}):
            client = (daemon := stack.enter_context(Daemon(config, **options)).start()).client()
            agent = published(client, verified_profile(client, release_of(SCRIPTED_AGENT)))
            talks[daemon] = [Talk(client, agent) for _ in range(SESSIONS)]

        def rate(daemon: Daemon) -> float:
            seconds, heard = turn_in_all(daemon, talks[daemon], FLOOD.format(count))
            assert {len(stream) for stream in heard} == {count}
            return count * SESSIONS / seconds

        rounds = [list(map(rate, talks)) for _ in range(1 if quick else 3)]
    ours, theirs = map(p50, zip(*rounds, strict=True))
    title = f"Durable session updates a second / release {release.COMMIT}"
    return [Row(title, ours / theirs, at_least=1.5, detail=f"{ours:,.0f} and {theirs:,.0f}")]
