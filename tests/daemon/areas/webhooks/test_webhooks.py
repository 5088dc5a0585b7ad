import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pinfold import Problem
from pinfold.daemon.areas.webhooks.sender import AT_ONCE, DOWN_AFTER, FIRST_PAUSE_SECONDS
from pinfold.protocols.api.webhooks import sign, verify
from tests.support.daemon import Daemon, eventually
from tests.support.guests import request, shell
from tests.support.people import colleague


class Receiver(BaseHTTPRequestHandler):
    """Answers with the statuses in its path, one for each try, until the path is mended."""

    def do_POST(self):
        tries = self.server.seen.setdefault(self.path, [])
        tries.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200 if self.path in self.server.mended else int(self.path.split("/")[len(tries)]))
        self.send_header("Location", "/200/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.seen, server.address = {}, f"127.0.0.1:{server.server_port}"
        server.mended = set()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def config(receiver, pauses):
    return f'[webhooks]\nallow = ["{receiver.address}"]\nretry_seconds = {pauses}'


@pytest.fixture(scope="module")
def daemon(receiver):
    with Daemon(config(receiver, [0.05, 0.05])) as own:
        yield own.start()


def settled(client, webhook):
    (delivery,) = eventually(
        lambda: [d for d in client.webhooks.deliveries(webhook.id).items if not d.due_at]
    )
    return delivery


def test_the_signature_is_hmac_sha256_of_id_time_and_body():
    # From `printf 'a.1.{}' | openssl dgst -sha256 -hmac key -binary | base64`.
    assert (
        sign("whsec_a2V5", "a", 1, b"{}")["webhook-signature"]
        == "v1,bL1jQXV9xdvhtjVTxMVmcec+7wicDeM5+UJZVhyrJw0="
    )


def test_a_finished_run_is_delivered_signed_and_retried_under_one_id(daemon, client, receiver):
    webhook = client.webhooks.create({"url": f"http://{receiver.address}/500/204"})
    shell(daemon.tenant(), "true")
    run, _ = shell(client, "exit 3")
    delivery = settled(client, webhook)
    assert (delivery.subject, delivery.tries, delivery.error) == (run.id, 2, None)
    for headers, body in receiver.seen["/500/204"]:
        assert (headers["webhook-id"], json.loads(body)["data"]) == (delivery.id, run.model_dump(mode="json"))
        assert verify(webhook.secret, headers, body, time.time())
        assert not verify(webhook.secret, headers, body + b" ", time.time())
        assert not verify(webhook.secret, headers, body, time.time() + 400)
    assert webhook.secret not in daemon.http(client.link.token).get("/v1/webhooks").text


def test_a_limited_tokens_webhook_hears_only_of_its_persons_work(daemon, client, receiver):
    alice, bob = (colleague(daemon, client, name) for name in ("alice", "bob"))
    hers, all_work = (
        each.webhooks.create({"url": f"http://{receiver.address}/200/200/200"}) for each in (alice, client)
    )
    run_ids = [shell(each, "true")[0].id for each in (alice, bob)]
    assert [each.subject for each in alice.webhooks.deliveries(hers.id).items] == run_ids[:1]
    assert {each.subject for each in client.webhooks.deliveries(all_work.id).items} == set(run_ids)
    assert [len(each.webhooks.list().items) for each in (bob, alice, client)] == [0, 1, 2]


def test_a_redirect_is_not_followed_and_tries_are_bounded(client, receiver):
    webhook = client.webhooks.create({"url": f"http://{receiver.address}/307/307/307"})
    shell(client, "true")
    delivery = settled(client, webhook)
    assert (delivery.tries, delivery.delivered_at, delivery.error) == (3, None, "The receiver answered 307.")
    assert "/200/redirected" not in receiver.seen


@pytest.mark.slow
def test_a_receiver_that_is_down_is_left_alone_and_gets_everything_once_it_is_back(start_daemon, receiver):
    client = start_daemon(config(receiver, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 600])).client()
    path = "/503" * 100
    webhook = client.webhooks.create({"url": f"http://{receiver.address}{path}"})
    began = time.monotonic()
    runs = client.runs.submit_batch([request("true")] * 20, wait=60).runs
    eventually(lambda: len(receiver.seen.get(path, ())) >= DOWN_AFTER)
    # Those that found it down, those under way by then, and at most one for each pause.
    assert len(receiver.seen[path]) < DOWN_AFTER + AT_ONCE + (time.monotonic() - began) / FIRST_PAUSE_SECONDS
    receiver.mended.add(path)
    eventually(lambda: all(d.delivered_at for d in client.webhooks.deliveries(webhook.id).items))
    assert {json.loads(body)["data"]["id"] for _, body in receiver.seen[path]} == {run.id for run in runs}


@pytest.mark.slow
def test_deliveries_that_wait_for_a_receiver_that_stays_down_are_given_up(client, receiver):
    webhook = client.webhooks.create({"url": f"http://{receiver.address}{'/500' * 100}"})
    client.runs.submit_batch([request("true")] * 20, wait=60)
    eventually(lambda: not any(d.due_at for d in client.webhooks.deliveries(webhook.id).items))
    deliveries = client.webhooks.deliveries(webhook.id).items
    assert [(d.delivered_at, d.error) for d in deliveries] == [(None, "The receiver answered 500.")] * 20
    assert sum(d.tries for d in deliveries) < 3 * 20
    assert (client.webhooks.delete(webhook.id).id, client.webhooks.list().items) == (webhook.id, [])


def test_an_address_that_the_operator_did_not_list_is_refused(client, receiver):
    with pytest.raises(Problem, match=r"webhooks\.allow"):
        client.webhooks.create({"url": f"http://localhost:{receiver.server_port}/200"})
    assert client.webhooks.list().items == []


@pytest.mark.slow
def test_a_delivery_that_is_due_survives_a_crash(start_daemon, receiver):
    daemon = start_daemon(config(receiver, [2]))
    client = daemon.client()
    webhook = client.webhooks.create({"url": f"http://{receiver.address}/503/200"})
    shell(client, "true")
    eventually(lambda: client.webhooks.deliveries(webhook.id).items[0].tries)
    daemon.kill()
    daemon.start()
    assert settled(client, webhook).delivered_at
