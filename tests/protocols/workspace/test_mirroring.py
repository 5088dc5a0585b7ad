import itertools

import pytest

from pinfold.protocols.workspace.mirroring import plan


def test_only_a_file_that_the_user_left_alone_is_pulled():
    for was, ours, theirs in itertools.product([{}, {"f": "100644:a"}, {"f": "100644:b"}], repeat=3):
        steps = plan(was, ours, theirs)
        assert bool(steps.pull) == (ours == was != theirs)
        assert bool(steps.push) == (was != ours != theirs)
        assert bool(steps.conflicts) == (was != ours != theirs != was)


@pytest.mark.parametrize(
    "path",
    ["../f", "/f", "a//f", ".git/hooks/x", "a/.GIT/config", ".git", ".g\u200cit/x", "GIT~1/x", ".git./x"],
)
def test_a_path_outside_the_folder_or_inside_git_is_refused(path):
    steps = plan({}, {}, {path: "100644:a", ".github/x": "100644:a"})
    assert (steps.pull, list(steps.refused)) == ([".github/x"], [path])


def test_a_link_is_not_written_back():
    assert plan({}, {}, {"f": "120000:a"}).refused == {"f": "it is a link"}
