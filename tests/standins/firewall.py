"""What each provider's firewall would do with a TCP connection. Nothing is enforced, and nothing is dialled."""

import ipaddress
import itertools

EVERYWHERE = "0.0.0.0/0"


def as_range(rule):
    try:
        return ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return None


def overlap(rules):
    return any(a.overlaps(b) for a, b in itertools.combinations(filter(None, map(as_range, rules)), 2))


def allows(allowed, denied, host):
    if EVERYWHERE not in denied or host in allowed:
        return True
    address = as_range(host)
    return bool(address) and any(address.subnet_of(each) for each in filter(None, map(as_range, allowed)))


def verdict(allowed, denied, host, resolvers, is_filtered):
    if not as_range(host) and not any(allows(allowed, denied, resolver) for resolver in resolvers):
        return "lookup times out"
    return "connected" if allows(allowed, denied, host) or not is_filtered else "accepted, then closed"
