from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.oci.challenges import parse_challenge, parse_retry_after

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def test_a_challenge_may_mix_quoted_and_bare_values():
    header = 'Bearer Realm="https://a.example/token?x=1", service=registry,scope="repository:a:pull,push"'
    assert parse_challenge(header) == (
        "bearer",
        {"realm": "https://a.example/token?x=1", "service": "registry", "scope": "repository:a:pull,push"},
    )


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.sampled_from(["realm", "service", "scope"]), st.text('ab=," \\', max_size=12)))
def test_any_quoted_value_is_read_back_whole(parameters):
    quoted = {key: value.replace("\\", "\\\\").replace('"', '\\"') for key, value in parameters.items()}
    header = "Bearer " + ",".join(f'{key}="{value}"' for key, value in quoted.items())
    assert parse_challenge(header) == ("bearer", parameters)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("Tue, 01 Jan 2030 00:01:00 GMT", 60),
        ("Mon, 01 Jan 2001 00:00:00 GMT", 0),
        ("9" * 400, 86400),
        *((header, None) for header in ("", "-1", "nan", "soon")),
    ],
)
def test_retry_after_is_a_number_or_a_date(header, seconds):
    assert parse_retry_after(header, NOW) == seconds
