import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.builds.git import Advertisement, check_ref, check_url, identity
from pinfold.protocols.problems import Problem

A, B, C, D = (letter * 40 for letter in "abcd")
REFS = [
    (A, "HEAD"),
    (A, "refs/heads/main"),
    (B, "refs/heads/größe"),
    (B, "refs/heads/both"),
    (D, "refs/pull/7/head"),
    (C, "refs/tags/both"),
    (C, "refs/tags/v1"),
    (D, "refs/tags/v1^{}"),
]


def packet(text):
    return b"%04x%s" % (len(text.encode()) + 4, text.encode())


FRAMED = b"".join(
    [packet("# service=git-upload-pack\n"), b"0000", packet(f"{A} HEAD\0thin-pack agent=git/2\n")]
    + [packet(f"{commit} {name}\n") for commit, name in REFS[1:]]
    + [b"0000"]
)
BARE = "".join(f"{commit}\t{name}\n" for commit, name in REFS).encode()


def resolve(ref, data, framed=True, size=10**6):
    advertisement = Advertisement(ref, framed=framed)
    for start in range(0, len(data), size):
        advertisement.feed(data[start : start + size])
    return advertisement.commit()


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize(("data", "framed"), [(FRAMED, True), (BARE, False)], ids=["smart", "plain"])
def test_each_way_to_name_a_commit_resolves_however_the_answer_is_cut(data, framed, size):
    wanted = {"HEAD": A, "main": A, "größe": B, "v1": D, "refs/tags/both": C, "pull/7/head": D, C.upper(): C}
    assert {ref: resolve(ref, data, framed, size) for ref in wanted} == wanted


@pytest.mark.parametrize(
    ("ref", "data", "code"),
    [
        ("both", FRAMED, "ambiguous_ref"),
        ("gone", FRAMED, "ref_not_found"),
        (A[:7], FRAMED, "ref_not_found"),
        ("main", FRAMED[:-4], "not_a_repository"),
        ("main", FRAMED + b"00", "not_a_repository"),
        ("main", b"<!doctype html>", "not_a_repository"),
        ("main", b"", "not_a_repository"),
    ],
)
def test_what_does_not_name_one_commit_is_refused(ref, data, code):
    with pytest.raises(Problem) as refusal:
        resolve(ref, data)
    assert refusal.value.code == code


def test_a_line_that_never_ends_is_not_kept():
    with pytest.raises(Problem):
        Advertisement("main", framed=False).feed(b"a" * 100_000)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, len(FRAMED)), st.binary(max_size=8), st.booleans())
def test_a_damaged_answer_gives_a_commit_id_or_a_problem(place, noise, framed):
    data = FRAMED if framed else BARE
    with contextlib.suppress(Problem):
        assert len(bytes.fromhex(resolve("main", data[:place] + noise + data[place + 1 :], framed))) == 20


@pytest.mark.parametrize(
    "url",
    [
        "--upload-pack=id",
        "file:///srv/repository",
        "/srv/repository",
        "ext::sh -c id",
        "ssh://example.org/a",
        "git@example.org:a/b.git",
        "https://-oProxyCommand=id/a",
        "https://user:secret@example.org/a",
        "https://example.org/a\n",
        "https://example.org/a?b",
        "https://example.org/a/../b",
        "https://example.org/a/%2E%2e/b",
        "https://example.org:99999/a",
    ],
)
def test_only_a_plain_http_url_is_a_repository(url):
    with pytest.raises(ValueError, match=r"must|out of range") as refusal:
        check_url(url)
    assert "secret" not in str(refusal.value)


def test_spellings_of_one_repository_are_one_identity():
    spellings = ["https://Example.org/a/b", "HTTPS://example.org:443/a/b.git/"]
    others = ["http://example.org/a/b", "https://example.org/a/b-2", "https://example.org:8443/a/b"]
    assert len({identity(check_url(url)) for url in spellings}) == 1
    assert len({identity(check_url(url)) for url in spellings + others}) == 4


@pytest.mark.parametrize(
    "ref", ["", "-x", "--upload-pack=id", "a..b", "a b", "a\n", "HEAD~1", "a:b", "a/", "@"]
)
def test_a_ref_that_git_would_misread_is_refused(ref):
    with pytest.raises(ValueError, match="must be a branch"):
        check_ref(ref)
