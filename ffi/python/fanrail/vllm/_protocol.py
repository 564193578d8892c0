"""What servers tell each other.

The sender's scheduler gives some blocks a key, which the proxy takes to the receiver. Each of the
receiver's ranks claims the key when the request arrives. Once it has blocks it asks for them to be
written, under a ticket, or else it releases the key. The sender is prefill, except when decode
gives a finished turn back.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from fanrail import Address
from fanrail.vllm._geometry import Geometry, Grid, Part, Span, Stack

#: In the tag, the parameters and each note. Raise it with any change to `Handover` or `Note` that
#: an older rank cannot ignore.
VERSION = 2
REGION = "vllm-kv"
MAX_RANKS = 256
#: The longest that a server waits for another's queue. A hung scheduler looks alive to the engine.
QUEUE_S = 600

Verb: TypeAlias = Literal["hello", "claim", "ask", "release", "stalled"]
HELD, GONE = b"held", b"gone"


class Handover(NamedTuple):
    """Where the KV of a request's first tokens waits: its key, and each rank's address.

    Any client can write one, so none of it is trusted. The engine dials only addresses that are
    signed with the secret. Each rank tells its own place, and checks the key and the tokens.
    """

    key: str
    tokens: int
    ranks: tuple[str, ...]
    grid: Grid
    #: Both servers were called at once, so the sender may not know the key yet.
    is_early: bool = False

    def encode(self) -> dict[str, Any]:
        ranks = {"ranks": list(self.ranks), "stages": self.grid.stages, "shards": self.grid.shards}
        return {"version": VERSION, "key": self.key, "tokens": self.tokens, **ranks}

    @staticmethod
    def parse(value: object) -> Handover:
        if isinstance(value, dict) and "key" in value:
            _check_version("its kv_transfer_params have", value)
        match value:
            case {
                "key": str(key),
                "tokens": int(tokens),
                "ranks": [*ranks],
                "stages": int(stages),
                "shards": int(shards),
            } if (
                re.fullmatch("[0-9a-f]{1,255}", key)
                and min(tokens, stages, shards) > 0
                and 0 < len(ranks) <= MAX_RANKS
                and len(ranks) % (stages * shards) == 0
                and all(isinstance(it, str) for it in ranks)
            ):
                # `connect` would also take `host:port`, and `Address` refuses that.
                addresses = tuple(str(Address(it)) for it in ranks)
                if len(set(addresses)) == len(addresses):
                    grid = Grid(stages, len(ranks) // stages, shards)
                    return Handover(key, tokens, addresses, grid)
        raise ValueError("its kv_transfer_params do not come from a FanrailConnector")


def agreed_key(transfer_id: object, fingerprint: str) -> str:
    """The key that two servers work out alone, when a proxy calls both at once."""
    if not (isinstance(transfer_id, str) and transfer_id):
        raise ValueError("its transfer_id must be text, and not empty")
    return hashlib.sha256(ascii(transfer_id).encode()).hexdigest()[:32] + fingerprint


class Note(NamedTuple):
    """From one rank to another. Fields that keep their defaults are not sent.

    A receiver's first note is "hello". It is a request, and the reply is the sender's "hello". The
    receiver then says "ask" or "release", after "claim" if it has to wait for blocks. A claim can
    be a request too, whose reply is `HELD` or `GONE`.
    """

    verb: Verb
    geometry: Geometry | None = None
    key: str = ""
    tokens: int = 0
    is_early: bool = False
    ticket: int = 0
    timeout: float = 0
    #: The receiver's blocks in each of its cache groups.
    spans: tuple[Span, ...] = ()

    def encode(self) -> bytes:
        defaults = self._field_defaults
        fields = {name: it for name, it in self._asdict().items() if it != defaults.get(name)}
        text = json.dumps({"version": VERSION, **_plain(fields)}, separators=(",", ":"))
        return text.encode()

    @staticmethod
    def decode(data: bytes) -> Note:
        """Keys that it does not know are a later release's additions."""
        fields = dict(json.loads(data))
        _check_version("it has", fields)
        note: Note = _record(Note, fields)
        if note.verb not in get_args(Verb):
            raise ValueError("its verb is unknown")
        if (note.verb == "hello") != isinstance(note.geometry, Geometry):
            raise ValueError("a geometry belongs in a greeting, and only there")
        return note


_RECORDS = {"geometry": Geometry, "grid": Grid, "stacks": Stack, "parts": Part, "spans": Span}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON would make a list of each record, and a list has no room to grow."""
    for name in fields.keys() & _RECORDS.keys():
        if isinstance(value := fields[name], _RECORDS[name]):
            fields[name] = _plain(fields[name]._asdict())
        else:
            fields[name] = [_plain(it._asdict()) for it in value]
    return fields


def _record(kind: Any, fields: Any) -> Any:
    known = {name: value for name, value in dict(fields).items() if name in kind._fields}
    for name, value in known.items():
        if name in _RECORDS and isinstance(value, list):
            known[name] = tuple(_record(_RECORDS[name], it) for it in value)
        elif name in _RECORDS:
            known[name] = _record(_RECORDS[name], value)
        elif isinstance(value, list):
            known[name] = tuple(map(tuple, value) if name == "waves" else value)
    return kind(**known)


def _check_version(subject: str, fields: dict[Any, Any]) -> None:
    # Version 1 had no such key.
    if (version := fields.get("version", 1)) != VERSION:
        raise ValueError(f"{subject} version {version!r:.20}, and we read {VERSION}")
