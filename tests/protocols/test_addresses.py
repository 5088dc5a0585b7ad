from ipaddress import ip_address

import pytest

from pinfold.protocols.addresses import AllowList, is_public, split_endpoint

PRIVATE = """
    0.0.0.0 127.0.0.1 10.1.2.3 172.16.0.1 192.168.0.1 169.254.169.254 100.100.100.200 192.0.0.192 168.63.129.16
    198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff0e::1 ::ffff:127.0.0.1 ::127.0.0.1
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1::1 2001::1 2001:db8::1
"""
INSIDE = ip_address("10.0.0.5")


@pytest.mark.parametrize("text", PRIVATE.split())
def test_a_private_address_is_private_in_every_spelling(text):
    assert not is_public(ip_address(text))


@pytest.mark.parametrize(
    "text", ["1.1.1.1", "172.32.0.1", "2606:4700::1", "::ffff:1.1.1.1", "64:ff9b::1.1.1.1"]
)
def test_a_public_address_is_public(text):
    assert is_public(ip_address(text))


def test_listing_opens_one_host_and_port():
    listed = AllowList(["Git.Example.org:443", "[0::1]:5000", "10.0.0.5:80"])
    assert listed.permits("git.example.org.", 443, INSIDE)
    assert listed.permits("::1", 5000, ip_address("::1"))
    assert listed.permits("any.example", 80, INSIDE)
    assert not listed.permits("git.example.org", 22, INSIDE)
    assert not listed.permits("other.example.org", 443, INSIDE)


def test_a_wildcard_covers_names_beneath_it_but_opens_no_private_address():
    listed = AllowList(["*.example.org:443"])
    assert listed.covers("a.b.example.org", 443)
    assert not listed.covers("example.org", 443)
    assert not listed.covers("badexample.org", 443)
    assert not listed.permits("a.example.org", 443, INSIDE)
    assert not listed.permits("*.example.org", 443, INSIDE)


@pytest.mark.parametrize(
    "text", ["a.org", "https://a.org:443", "a.org:443/x", "a.org:0", "a.org:70000", "*:443"]
)
def test_a_malformed_entry_is_refused(text):
    with pytest.raises(ValueError, match="host:port"):
        split_endpoint(text)
