import json

import pytest

from pinfold.protocols.gate.packages import Uninstallable, package_to_install, registry_endpoint, relocated

NEEDS = b'{"devDependencies": {"a": "1"}}'


def locked(lock):
    return package_to_install({"package.json": NEEDS, "package-lock.json": json.dumps(lock).encode()})


@pytest.mark.parametrize("files", [{}, {"package.json": b'{"dependencies": {}}', "package-lock.json": b"{"}])
def test_a_package_without_dependencies_installs_nothing(files):
    assert package_to_install(files) is None


def test_the_shrinkwrap_comes_before_the_lockfile():
    files = {"package.json": NEEDS, "package-lock.json": b"{", "npm-shrinkwrap.json": b"{}"}
    assert package_to_install(files).lockfile_name == "npm-shrinkwrap.json"


def test_registry_packages_are_taken_with_or_without_a_url():
    packages = {
        "": {"link": True},
        "node_modules/a": {},
        "node_modules/b": {"resolved": "https://x.test/b.tgz"},
    }
    assert locked({"packages": packages}).digest != locked({"packages": {}}).digest


@pytest.mark.parametrize(
    "lock",
    [
        {"packages": {"node_modules/a/node_modules/@s/b": {"resolved": "git+ssh://x.test/b"}}},
        {"packages": {"node_modules/@s/b": {"resolved": "file:b.tgz"}}},
        {"packages": {"node_modules/@s/b": {"link": True}}},
        {"packages": {"node_modules/@s/b": {"resolved": None}}},
        {"dependencies": {"a": {"version": "1", "dependencies": {"@s/b": {"version": "github:s/b"}}}}},
        {"dependencies": {"@s/b": {"version": "link:../b"}}},
    ],
)
def test_a_package_from_outside_the_registry_is_refused_by_name(lock):
    with pytest.raises(Uninstallable, match=r"workspace packages \('@s/b'\)"):
        locked(lock)


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"package.json": NEEDS}, "pnpm and yarn lockfiles are not read"),
        ({"package.json": b"{"}, "package.json is not valid JSON"),
        ({"package.json": NEEDS, "package-lock.json": b"<<<<"}, "package-lock.json is not valid JSON"),
    ],
)
def test_a_missing_or_broken_file_is_named(files, why):
    with pytest.raises(Uninstallable, match=why):
        package_to_install(files)


def test_a_registry_url_gives_its_endpoint_and_may_hold_no_credentials():
    urls = ["https://npm.test/", "http://npm.test/a/b", "http://[::1]:4873", "https://[::1]/"]
    assert list(map(registry_endpoint, urls)) == ["npm.test:443", "npm.test:80", "[::1]:4873", "[::1]:443"]
    for url in ("npm.test", "https://me:secret@npm.test/", "https://npm.test:0/"):
        with pytest.raises(ValueError, match="must be"):
            registry_endpoint(url)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("https://old.example/a/-/a-1.0.0.tgz", "a/-/a-1.0.0.tgz"),
        ("http://old.example/api/npm/all/@s/a/-/@s/a-1.0.0.tgz?x=1", "@s/a/-/a-1.0.0.tgz"),
    ],
)
def test_a_tarball_moves_to_the_registry_whatever_path_it_had(url, path):
    lockfile = json.dumps({"dependencies": {"b": {"dependencies": {"alias": {"resolved": url}}}}}).encode()
    moved = json.loads(relocated(lockfile, "https://new.example/npm/"))
    assert (
        moved["dependencies"]["b"]["dependencies"]["alias"]["resolved"] == f"https://new.example/npm/{path}"
    )
