"""Every setting, defined once: each field is a keyword, a flag and a `DYNAMICCL_*` variable."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from dynamiccl.errors import InputError


def _choice(*allowed: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in allowed:
            raise ValueError(f"expected one of {', '.join(allowed)}")
        return value

    return parse


def _switch(value: Any) -> str:
    return ("off", "on")[value] if isinstance(value, bool) else _choice("on", "off")(value)


def _alpha(value: Any) -> float:
    if not 0 < float(value) <= 1:
        raise ValueError("expected a number in (0, 1]")
    return float(value)


def _port(value: Any) -> int:
    if not 0 < int(value) < 65536:
        raise ValueError("expected a port from 1 to 65535")
    return int(value)


def _path(value: Any) -> str:
    # Absolute, because scripts change directory after they are launched.
    return os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111


def _option(default: Any, parse: Callable[[Any], Any], metavar: str, text: str, shared: bool = False) -> Any:
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "shared": shared}
    )


@dataclass(frozen=True)
class Options:
    mode: str | None = _option(
        None,
        _choice("off", "observe", "tune"),
        "off|observe|tune",
        "'observe' measures and runs only stock (default: tune Gloo, count NCCL's calls)",
        shared=True,
    )
    arm: str | None = _option(None, str, "NAME", "pin one arm, for runs that repeat bit for bit", shared=True)
    policy: str = _option("adaptive", str, "NAME", "the bandit policy (default: adaptive)", shared=True)
    alpha: float = _option(0.1, _alpha, "A", "the EWMA's step size (default: 0.1)", shared=True)
    shared_memory: str = _option(
        "on",
        _switch,
        "on|off",
        "share memory between ranks of a host (default: on)",
        shared=True,
    )
    summary: str = _option("on", _switch, "on|off", "print a summary at exit (default: on)")
    debug: str = _option("off", _switch, "on|off", "log each decision and caught error (default: off)")
    profile: str | None = _option(None, _path, "FILE", "start from what this file holds, and save to it")
    log: str | None = _option(None, _path, "DIR", "record decisions and measurements here")
    stop_file: str = _option(
        "dynamiccl.stop", _path, "FILE", "run only stock while this file exists (default: ./dynamiccl.stop)"
    )
    metrics_port: int | None = _option(None, _port, "PORT", "serve Prometheus metrics on PORT + local rank")
    metrics_address: str = _option("127.0.0.1", str, "ADDRESS", "where to listen (default: 127.0.0.1)")
    metrics_textfile: str | None = _option(None, _path, "FILE", "write metrics for node-exporter here")

    @classmethod
    def load(cls, keywords: Mapping[str, Any]) -> Self:
        """A keyword wins over its variable, and the variable over the default."""
        known = {option.name: option for option in fields(cls)}
        if unknown := sorted(keywords.keys() - known.keys()):
            raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        values: dict[str, Any] = {}
        for name, option in known.items():
            source, value = name, keywords.get(name)
            if value is None:
                source, value = _variable(name), os.environ.get(_variable(name)) or option.default
            try:
                values[name] = None if value is None else option.metadata["parse"](value)
            except (TypeError, ValueError) as error:
                raise InputError(f"{source}={value!r}: {error}") from None
        return cls(**values)

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("dynamiccl options")
        for option in fields(cls):
            flag = "--" + option.name.replace("_", "-")
            group.add_argument(flag, metavar=option.metadata["metavar"], help=option.metadata["help"])

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        return cls.load({option.name: getattr(args, option.name) for option in fields(cls)})

    def variables(self) -> dict[str, str]:
        """The environment that gives a child process these options."""
        return {_variable(name): str(value) for name, value in vars(self).items() if value is not None}

    def shared(self) -> dict[str, Any]:
        """The options on which all ranks must agree."""
        return {
            option.name: getattr(self, option.name) for option in fields(self) if option.metadata["shared"]
        }


def _variable(name: str) -> str:
    return f"DYNAMICCL_{name.upper()}"
