"""Keeps stock's outcomes on disk, so that a second pass runs only dynamiccl."""

import json
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

from tests.programs.runner import Outcome


class Cache:
    def __init__(self, folder, torch_version):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        # The interpreter gives a program its meaning, so a change to it must miss too.
        sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("interpreter/*.py"))]
        self._context = sha256(json.dumps([torch_version, sources]).encode()).hexdigest()

    def get(self, program):
        path = self._path(program)
        return Outcome(**json.loads(path.read_text())) if path.exists() else None

    def put(self, program, outcome):
        with NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
            json.dump(asdict(outcome), file)
        Path(file.name).replace(self._path(program))

    def _path(self, program):
        key = sha256(json.dumps([self._context, program], sort_keys=True).encode()).hexdigest()
        return self._folder / f"{key}.json"
