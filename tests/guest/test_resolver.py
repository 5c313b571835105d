"""The parts of the guest's DNS server that need no VM."""

from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from boxwood.guest.network import resolver

HEADER = b"\0\7\1\0\0\1" + bytes(6)


def test_a_query_is_cut_after_its_question():
    query = HEADER + b"\3WWW\4site\0\0\1\0\1"
    assert resolver.parse(query + b"an EDNS record") == ("www.site", query)


def query_for(labels):
    return HEADER + b"".join(bytes([len(each)]) + each for each in labels) + bytes(5)


@given(st.binary(max_size=20) | st.lists(st.binary(max_size=70), max_size=8).map(query_for))
def test_any_packet_gives_a_name_that_the_host_takes_or_a_value_error(packet):
    with suppress(ValueError):
        name, query = resolver.parse(packet)
        assert (len(name) <= 255, packet.startswith(query)) == (True, True)


def test_the_names_in_use_keep_their_addresses_while_the_rest_are_forgotten(monkeypatch):
    monkeypatch.setattr(resolver, "MAX_NAMES", 3)
    monkeypatch.setattr(resolver, "_STAND_INS", resolver._STAND_INS[:5])
    names = resolver.Names()
    kept, lost = names.address_of("kept"), names.address_of("lost")
    for number in range(20):
        assert names.host_at(names.address_of(f"name{number}")) == f"name{number}"
        assert names.host_at(kept) == "kept"
    assert names.host_at(lost) != "lost"
