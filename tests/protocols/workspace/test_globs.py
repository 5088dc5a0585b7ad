import pytest

from pinfold.protocols.workspace.globs import Glob

PATHS = ["a.png", ".b.png", "plots/c.png", "plots/old/d.png", "x[1].txt"]


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("*.png", PATHS[:2]),
        ("plots/*.png", PATHS[2:3]),
        ("**/*.png", PATHS[:4]),
        ("plots", PATHS[2:4]),
        ("x[1].txt", PATHS[4:]),
        ("A.png", []),
    ],
)
def test_a_pattern_chooses_files_and_leads_to_their_folders(pattern, chosen):
    glob = Glob(pattern)
    assert [path for path in PATHS if glob.matches(path)] == chosen
    assert all(glob.may_match_beneath(path.rpartition("/")[0]) for path in chosen if "/" in path)


def test_a_folder_that_cannot_hold_a_match_is_not_entered():
    assert not Glob("plots/*.png").may_match_beneath("node_modules")
