from dataclasses import replace

import pytest

from pinfold.protocols.fleet.authority import Authority
from pinfold.protocols.fleet.join import PREFIX, BadJoinToken, JoinToken

TOKEN = Authority(bytes(32)).join_token("wrk_1", "one", ("daemon.example.org:7422",))


def test_a_token_survives_being_wrapped():
    text = TOKEN.encode()
    assert JoinToken.decode(f" {text[:70]}\r\n{text[70:]}\n") == TOKEN


@pytest.mark.parametrize(
    "text",
    [
        "",
        "pf_an_api_token",
        PREFIX,
        PREFIX + "é",
        TOKEN.encode()[:-9],
        replace(TOKEN, seed=TOKEN.seed[::-1]).encode(),
        replace(TOKEN, seed="").encode(),
    ],
    ids=range(7),
)
def test_a_damaged_token_is_refused_with_the_fix(text):
    with pytest.raises(BadJoinToken, match=r"worker add|add it anew"):
        JoinToken.decode(text)


def test_a_token_does_not_print_its_seed():
    assert TOKEN.seed not in repr(TOKEN)


def test_the_secret_alone_gives_the_same_authority_again():
    first, second = Authority(bytes(32)), Authority(bytes(32))
    assert first.certificate == second.certificate
    assert first.account_jwt("wrk_1") == second.account_jwt("wrk_1")
