"""Seeded samples that depend only on the names of what is sampled, and not on their order."""

from collections.abc import Iterable, Mapping

import xxhash
from more_itertools import map_reduce


def _hash_to_unit_interval(name: str, seed: int) -> float:
    """Returns a pseudo-random number from 0 to 1 that is the same on every machine."""
    return xxhash.xxh3_64_intdigest(f"{seed} {name}".encode(errors="replace")) / 2**64


def shuffle_by_hash(names: Iterable[str], seed: int) -> list[str]:
    """Orders the names by a seeded hash, so that any subset keeps the same relative order."""
    return sorted(names, key=lambda name: (_hash_to_unit_interval(name, seed), name))


def shuffle_stratified(domains: Mapping[str, str], seed: int) -> list[str]:
    """Orders the names so that every prefix is a random sample with each domain's share.

    Each domain is shuffled and spread evenly from 0 to 1. It starts at a random offset, so that a
    small domain has its fair chance in a small sample.
    """
    places = {}
    for domain, names in map_reduce(domains, domains.__getitem__).items():
        offset = _hash_to_unit_interval(f"domain {domain}", seed)
        for rank, name in enumerate(shuffle_by_hash(names, seed)):
            places[name] = (rank + offset) / len(names)
    return sorted(places, key=lambda name: (places[name], name))
