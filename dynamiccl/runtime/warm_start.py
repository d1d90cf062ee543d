"""Reads the profile when a job starts and keeps it up to date, without ever losing what the file held."""

import threading
import time
from pathlib import Path

from dynamiccl.debug import log_error, logger
from dynamiccl.errors import InputError
from dynamiccl.tuning.profile import GroupProfile, Profile, load_profile, save_profile

# A job that is killed runs no exit handler, so the file is also written as it goes: soon, then seldom.
FIRST_SAVE_SECONDS, LONGEST_GAP_SECONDS = 5.0, 300.0
UNNAMED = "unnamed"
"""Begins the name of a group that was built by hand. Its ranks are its own, and may move."""


class WarmStart:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self._groups: dict[tuple[str, str], GroupProfile] = {}
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._started = time.monotonic()
        self._due: dict[str, float] = {}
        self._unsaved = False
        try:
            if path and Path(path).exists():
                self._groups = {(each.group, each.backend): each for each in load_profile(path).groups}
        except (InputError, OSError) as error:
            log_error(error)
            self._ignore(str(error))

    def lookup(
        self, group: str, backend: str, ranks: tuple[int, ...], hosts: tuple[str, ...]
    ) -> GroupProfile | None:
        with self._lock:
            stored = self._groups.get((group, backend))
            if group.startswith(UNNAMED):
                return stored if stored and stored.hosts == hosts else None
            homes = {
                rank: host
                for each in self._groups.values()
                if not each.group.startswith(UNNAMED)
                for rank, host in zip(each.ranks, each.hosts, strict=True)
            }
            moved = any(homes.get(rank, host) != host for rank, host in zip(ranks, hosts, strict=True))
            if moved or (stored and stored.ranks != ranks):
                self._ignore(f"{self._path} is from another cluster, or another placement of ranks on it")
                return None
        return stored

    def keep(self, profile: GroupProfile) -> None:
        with self._lock:
            stored = self._groups.get((profile.group, profile.backend))
            # A job that ended before it had a map has nothing to add to one that had.
            if self._path and not (stored and stored.topology and not profile.topology):
                self._groups[profile.group, profile.backend] = profile
                self._unsaved = True

    def due(self, group: str) -> bool:
        """Whether it is time to save the group's profile. It says so once."""
        age_seconds = time.monotonic() - self._started
        if not self._path or age_seconds < self._due.get(group, FIRST_SAVE_SECONDS):
            return False
        self._due[group] = age_seconds + min(age_seconds, LONGEST_GAP_SECONDS)
        return True

    def save(self) -> None:
        with self._saving:
            # Rounds take `_lock`, so it is not held while the disk is waited for.
            with self._lock:
                path, groups = self._unsaved and self._path, list(self._groups.values())
                self._unsaved = False
            try:
                if path:
                    save_profile(Profile(groups), path)
            except OSError as error:
                log_error(error)
                logger.warning("dynamiccl: cannot save the profile %s: %s", path, error)
                self._path = None

    def _ignore(self, reason: str) -> None:
        logger.warning("dynamiccl: ignoring the profile and leaving it as it is: %s", reason)
        self._path, self._groups = None, {}
