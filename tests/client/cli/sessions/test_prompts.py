import pytest

from pinfold.cli.sessions.prompts import MAX_BYTES, read_prompt
from pinfold.protocols.problems import Problem

TEXT = "  Fix the café's menu.\n\n\t- keep “quotes” "


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_prompt_is_the_same_however_it_was_saved(tmp_path, encoding, end):
    (file := tmp_path / "task.md").write_bytes(f"{TEXT}\n".replace("\n", end).encode(encoding))
    assert read_prompt(file) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \r\n", "is empty"),
        (b"one\ncaf\xe9", "line 2"),
        (b"PK\3\4\0\0", "not plain text"),
        (None, "is over"),
    ],
)
def test_a_file_that_is_no_prompt_is_named_with_the_cause(tmp_path, data, cause):
    (file := tmp_path / "task.md").write_bytes(data or b"x" * (MAX_BYTES + 1))
    with pytest.raises(Problem, match=f"task.md.*{cause}"):
        read_prompt(file)
