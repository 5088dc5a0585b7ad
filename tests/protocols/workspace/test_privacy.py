from pinfold.protocols.workspace.privacy import Privacy, named_by


def test_a_file_is_named_with_its_folder_and_by_the_rules_beside_it():
    rules = {".gitignore": "build/\n*.log\n!keep.log\n", "src/.gitignore": "/own\n"}
    named = {"build/keep.log", "a/build/b/c", "x.log", "src/own"}
    assert named_by(rules, {*named, "build", "keep.log", "own", "src/deep/own"}) == named


def test_neither_an_emptied_file_nor_a_later_exception_lets_a_path_through():
    privacy = Privacy({"vault"})
    for text in (".env\n", "", ".env\n!.env\n*.key\n", ".env\n"):
        privacy.remember({".gitignore": text})
    assert privacy.among([".env", "a.key", "vault/a", "vaulted", "a.py"]) == {".env", "a.key", "vault/a"}
    assert len(privacy.rules) == 2
