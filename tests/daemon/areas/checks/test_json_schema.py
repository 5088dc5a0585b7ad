import gzip

import pytest

from pinfold.daemon.areas.checks.builtins.json_schema import judge

SCHEMA = '{"properties": {"name": {"const": "é"}}}'.encode()
DOCUMENT = '{\r\n"name": "é"}'


@pytest.mark.parametrize(
    ("document", "schema", "result", "reason"),
    [
        (DOCUMENT.encode(), SCHEMA, "verified", "satisfies"),
        (DOCUMENT.encode("utf-8-sig"), SCHEMA, "verified", "satisfies"),
        (DOCUMENT.encode("utf-16"), gzip.compress(SCHEMA, mtime=0), "verified", "satisfies"),
        (b'{"name": 1}', SCHEMA, "refuted", "$.name"),
        (DOCUMENT.encode("cp1252"), SCHEMA, "inconclusive", "line 2; save it as UTF-8"),
        (b'{\n"name": }', SCHEMA, "inconclusive", "line 2"),
        (b'{"name": 1, "name": 2}', SCHEMA, "inconclusive", "twice"),
        (b"NaN", SCHEMA, "inconclusive", "finite"),
        (b"{}", b'{"type": "thing"}', "inconclusive", "The schema is not a valid"),
        (b"{}", b'{"$ref": "other.json"}', "inconclusive", "nothing is fetched"),
    ],
)
def test_the_reason_names_the_cause(tmp_path, document, schema, result, reason):
    (tmp_path / "document").write_bytes(document)
    (tmp_path / "schema").write_bytes(schema)
    verdict = judge(str(tmp_path / "document"), str(tmp_path / "schema"))
    assert verdict["result"] == result
    assert reason in verdict["reason"]
