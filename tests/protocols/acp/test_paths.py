import pytest

from pinfold.protocols.acp.paths import Translation

OUT = Translation("/workspace", "/srv/my app")
IN = Translation("/srv/my app", "/workspace")


@pytest.mark.parametrize(
    ("guest", "host"),
    [
        ("/workspace", "/srv/my app"),
        ("/workspace/a/b.py", "/srv/my app/a/b.py"),
        ("file:///workspace/%C3%A9.py#L1:2", "file:///srv/my%20app/%C3%A9.py#L1:2"),
    ],
)
def test_paths_and_uris_go_there_and_back(guest, host):
    assert (OUT.path(guest), IN.path(host)) == (host, guest)


@pytest.mark.parametrize("path", ["/workspace2/a", "/workspace/../etc", "/tmp/workspace", "workspace"])
def test_a_path_outside_the_folder_is_left_alone(path):
    assert OUT.path(path) == path


def test_mentions_change_but_the_content_of_files_does_not():
    def prompt(root):
        resource = {"uri": "file:///elsewhere", "text": "/srv/my app/kept"}
        return {"prompt": [{"text": f"Fix `{root}/a` in {root}. Not /srv/my apple"}, {"resource": resource}]}

    def update(root):
        content = [{"path": f"{root}/a", "newText": "/workspace/a"}, {"content": {"text": "/workspace"}}]
        return {"sessionUpdate": "tool_call", "title": f"Edit {root}/a", "content": content, "new": [1, None]}

    assert IN.message(prompt("/srv/my app")) == prompt("/workspace")
    assert OUT.message(update("/workspace")) == update("/srv/my app")
