import pytest

from pinfold.isolation.linux.accounts import Account, resolve

PASSWD = b"""root:x:0:0::/root:/bin/sh
# A comment, and a broken line.
app:x:one
toor:x:0:5::/root:/bin/sh
app:x:1500:1600::/home/app:/bin/sh
far:x:1000680000:1600::/:/bin/sh
""".splitlines()
GROUP = b"app:x:1600:\nvideo:x:44:other,app\r\naudio:x:29:application\n".splitlines()


@pytest.mark.parametrize(
    ("named", "account"),
    [
        ("app", Account(1500, 1600, (44,))),
        ("1500", Account(1500, 1600, (44,))),
        ("app:audio", Account(1500, 29)),
        ("app:missing", Account(1500, 1500)),
        ("7:8", Account(7, 8)),
        ("7", Account(7, 0)),
        ("far", Account(65534, 1600)),
        *((named, None) for named in ("", "root", "0", "00", "0:44", "toor", "stranger", "-1", "9" * 5000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_user_is_read_as_docker_reads_it_but_is_never_root(named, account):
    assert resolve(named, PASSWD, GROUP) == account
