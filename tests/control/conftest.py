"""Members with no torch and no group: each has a context of its own, and they talk over loopback."""

import threading

import pytest

from dynamiccl.control.context import Context
from dynamiccl.control.member import Member
from dynamiccl.control.rendezvous import Directory, Members


class Store:
    """Behaves as torch's stores do."""

    def __init__(self):
        self.values, self._lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value

    def compare_set(self, key, expected, desired):
        with self._lock:
            if self.values.get(key, "") == expected:
                self.values[key] = desired
            return self.values.get(key, expected).encode()

    def delete_key(self, key):
        return self.values.pop(key, None) is not None


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def join(store):
    """Given a server for each rank, returns the members."""
    started = []

    def start(servers, settings=lambda rank: {}):
        ranks = tuple(range(len(servers)))
        for rank, server in enumerate(servers):
            members = Members(ranks, rank, "test", "name", ("lo",), settings(rank))
            started.append(Member(Context(rank, len(ranks)), members, Directory(store), server))
            started[-1].start()
        return started

    yield start
    for member in started:
        member.close()
        assert not member.context.fallback or member.context.fallback.announced
