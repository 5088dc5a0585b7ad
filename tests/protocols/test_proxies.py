import pytest

from pinfold.protocols.proxies import Proxy, check_exemption, parse_proxy


def test_a_login_is_decoded_once_and_never_shown():
    proxy = parse_proxy("http://CORP%5Cann:p%2Fa@ss@Proxy.Example.org:3128/")
    assert proxy == Proxy("proxy.example.org", 3128, "Basic Q09SUFxhbm46cC9hQHNz")
    assert repr(proxy) == "Proxy(proxy.example.org:3128)"
    assert parse_proxy("http://[::1]") == Proxy("::1", 80)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "h:3128",
        "socks5://h:1",
        "https://h",
        "http://",
        "http://h:0",
        "http://u:s3cret/@h",
        "http://u:s3cret#@h",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="must be http://HOST:PORT") as refusal:
        parse_proxy(url)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("entry", "exempt", "proxied"),
    [
        ("corp.test", ["corp.test", "Git.CORP.test."], ["mycorp.test", "corp.test.org"]),
        (".corp.test", ["corp.test", "a.b.corp.test"], ["mycorp.test"]),
        ("*.corp.test:443", ["a.corp.test"], ["test"]),
        ("corp.test:80", [], ["corp.test"]),
        ("10.0.0.0/8", ["10.1.2.3"], ["11.0.0.1", "10.test", "fd00::1"]),
        ("10.0.0.1", ["10.0.0.1"], ["110.0.0.1"]),
        ("fd00::/8", ["fd00::1"], ["fe00::1"]),
        ("[fd00::1]:443", ["fd00:0::1"], ["fd00::2"]),
        ("*", ["a.test", "10.0.0.1"], []),
    ],
)
def test_no_proxy_takes_domains_addresses_and_ranges(entry, exempt, proxied):
    proxy = Proxy("proxy.test", 3128, no_proxy=(check_exemption(entry),))
    assert [host for host in exempt + proxied if proxy.carries(host, 443)] == proxied


@pytest.mark.parametrize("entry", ["", "a.test,b.test", "http://a.test", "10.0.0.0/33", "10.*"])
def test_an_entry_that_would_match_nothing_is_refused(entry):
    with pytest.raises(ValueError, match="one domain, address or range"):
        check_exemption(entry)


@pytest.mark.parametrize("host", ["localhost", "a.localhost", "127.0.0.2", "::1"])
def test_loopback_is_never_asked_of_a_proxy_on_another_machine(host):
    assert not Proxy("proxy.test", 3128).carries(host, 80)
    assert Proxy("127.0.0.1", 3128).carries(host, 80)
