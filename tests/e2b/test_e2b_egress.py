"""A client can narrow the operator's network, and never widen it."""

import itertools

import pytest

from boxwood import Machine, Network, Secret
from boxwood.actors.access import HostPattern
from boxwood.e2b.errors import Refusal
from boxwood.e2b.sandboxes.egress import Egress, narrowed

ALL = ["0.0.0.0/0"]


def allowed(granted, egress):
    return list(narrowed(Machine(network=Network(allow=granted)), egress).network.allow)


@pytest.mark.parametrize(
    ("granted", "egress", "left"),
    [
        ([], Egress(internet=True, allow=["a.test"]), []),
        ([], Egress(deny=["192.0.2.1"]), []),
        (["a.test"], Egress(allow=["b.test"]), ["a.test"]),
        (["a.test"], Egress(internet=False), []),
        (["a.test:443", "b.test"], Egress(deny=ALL, allow=["A.test", "c.test"]), ["a.test:443"]),
        (["x.a.test", "b.test"], Egress(deny=ALL, allow=["*.a.test"]), ["x.a.test"]),
        (["*:443"], Egress(deny=ALL, allow=["*.a.test"]), ["*.a.test:443"]),
        (["192.0.2.1"], Egress(deny=ALL, allow=["192.0.2.1/32"]), ["192.0.2.1"]),
    ],
)
def test_a_sandbox_gets_what_both_allow(granted, egress, left):
    assert allowed(granted, egress) == left


@pytest.mark.parametrize(
    "egress", [Egress(deny=["192.0.2.1"]), Egress(deny=ALL, allow=["192.0.2.0/24"]), Egress(deny=ALL, allow=["db"])]
)
def test_a_rule_that_cannot_be_kept_is_refused(egress):
    with pytest.raises(Refusal):
        allowed(["*"], egress)


def test_no_wish_reaches_a_host_or_a_private_address_that_the_operator_did_not_allow():
    patterns = ["*", "*.a.test", "x.a.test", "x.a.test:80", "*.test:80", "x.*", "localhost", "localhost:80"]
    places = list(itertools.product(["x.a.test", "y.a.test", "x.other", "localhost"], [80, 81]))

    def reach(allow):
        parsed = [HostPattern.parse("allow", each) for each in allow]
        public = {(place, False) for place in places for each in parsed if each.matches(*place)}
        return public | {(place, each.exact) for place in places for each in parsed if each.matches(*place)}

    for granted, wanted in itertools.product(itertools.combinations(patterns, 2), patterns):
        try:
            left = allowed(granted, Egress(deny=ALL, allow=[wanted]))
        except (Refusal, ValueError):
            continue
        assert reach(left) <= reach(granted)
        assert {place for place, _ in reach(left)} <= {place for place, _ in reach([wanted])}


def test_a_secret_s_hosts_are_narrowed_too():
    machine = Machine(secrets=[Secret("KEY", "a long value", ["a.test", "b.test"])])
    assert narrowed(machine, Egress(internet=False)).secrets == ()
    assert narrowed(machine, Egress(deny=ALL, allow=["b.test"])).secrets[0].hosts == ("b.test",)
