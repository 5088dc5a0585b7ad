"""What real servers make of the generated files and of the authority's claims."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from dataclasses import replace

import nats.errors
import pytest
from nats.aio.client import Client

from pinfold.daemon.areas.workers.accounts import NotPushed, push_accounts
from pinfold.isolation.net.nats_login import connect_options
from pinfold.protocols.fleet.authority import Authority
from tests.support.nats import Nats, free_addresses

STRANGER = Authority(bytes(32))


@pytest.fixture(scope="module")
def cluster():
    with Nats(3) as started:
        yield started


@asynccontextmanager
async def connected(token, node=0):
    async def ignore(_):
        pass

    client = Client()
    try:
        options = connect_options(replace(token, servers=token.servers[node : node + 1]))
        await client.connect(**options, allow_reconnect=False, connect_timeout=30, error_cb=ignore)
        yield client
    finally:
        await client.close()


async def until(holds):
    async with asyncio.timeout(60):
        while not await holds():
            await asyncio.sleep(0.02)


async def answer(client):
    async def respond(message):
        await message.respond(b"here")

    await client.subscribe("hello", cb=respond)
    await client.flush()


async def is_answered(client):
    try:
        return (await client.request("hello", timeout=30)).data == b"here"
    except nats.errors.NoRespondersError:
        return False


def test_a_worker_hears_the_daemon_across_nodes_and_no_other_worker_does(cluster):
    one, other = cluster.enrol("one"), cluster.enrol("other")

    async def talk():
        async with (
            connected(one.worker, 0) as worker,
            connected(one.daemon, 2) as daemon,
            connected(other.worker, 0) as neighbour,
        ):
            await answer(worker)
            await until(lambda: is_answered(daemon))
            assert not await is_answered(neighbour)

    asyncio.run(talk())


@pytest.mark.parametrize("node", range(3))
def test_a_revoked_worker_is_dropped_and_cannot_come_back(cluster, node):
    enrolled = cluster.enrol()

    async def talk():
        async with connected(enrolled.worker, node) as worker:

            async def is_dropped():
                return worker.is_closed

            cluster.revoke(enrolled)
            await until(is_dropped)
        with pytest.raises(nats.errors.Error, match="maximum account active connections"):
            async with connected(enrolled.worker, node):
                pass

    asyncio.run(talk())


def test_a_revocation_outlasts_the_server():
    with Nats() as alone:
        enrolled = alone.enrol()
        alone.revoke(enrolled)
        alone.nodes[0].kill()
        alone.nodes[0].start()

        async def talk():
            async with connected(enrolled.worker):
                pass

        with pytest.raises(nats.errors.Error, match="maximum account active connections"):
            asyncio.run(talk())


def test_a_worker_refuses_the_servers_of_another_fleet(cluster):
    async def talk():
        async with connected(STRANGER.join_token("wrk_1", "lost", cluster.servers)):
            pass

    with pytest.raises(ssl.SSLCertVerificationError):
        asyncio.run(talk())


def test_a_worker_sends_nothing_to_a_server_without_tls():
    async def talk():
        heard = asyncio.Future()

        async def greet(reader, writer):
            writer.write(b'INFO {"auth_required": true, "nonce": "n", "max_payload": 1024}\r\n')
            heard.set_result(await reader.readline())
            writer.close()

        async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
            address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            with pytest.raises(nats.errors.Error):
                async with connected(STRANGER.join_token("wrk_1", "lost", (address,))):
                    pass
            return await heard

    assert asyncio.run(talk()) == b""


def test_a_push_with_no_server_up_says_why():
    with pytest.raises(NotPushed, match="Connect call failed"):
        push_accounts(STRANGER.system_token(free_addresses(2)), [])
