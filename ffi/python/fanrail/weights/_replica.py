"""The side that wants the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fanrail import _slices
from fanrail._errors import InvalidArgumentError
from fanrail._fanrail import Address, Engine, Peer
from fanrail._slices import Cuts
from fanrail.weights import _tensors
from fanrail.weights._manifest import Catalog, Library, Manifest
from fanrail.weights._receiver import Receiver
from fanrail.weights._sources import Sources
from fanrail.weights._targets import Request, Targets


@dataclass(frozen=True, slots=True)
class Weights:
    """One whole version."""

    version: str
    tensors: dict[str, Any]


class _Preparer:
    """It is apart from `Replica`, so that dropping one closes it without the garbage collector."""

    def __init__(self, engine: Engine, request: Request, into: Mapping[str, Any] | None) -> None:
        self._engine, self._request, self._into = engine, request, into
        self.targets: Targets | None = None

    def review(self) -> None:
        if self.targets is not None and not self.targets.suits(self._into):
            self.targets = None

    def __call__(self, catalog: Catalog) -> Targets:
        if self.targets is None or self.targets.catalog is not catalog:
            self.targets = Targets(self._engine, catalog, self._request, self._into)
        return self.targets


class Replica:
    """Pulls one version after another into the same tensors, by a plan that it makes once.

    `source` is a peer or an address, or a list of them: every rank of the publisher, and any
    replicas that serve.

    - `names`: the tensors wanted. By default those of `into`, or else all.
    - `shards`: the part wanted of some tensors. The others come whole.
    - `device`, `library`: where new tensors are made, and by what. By default that is PyTorch on a
      GPU, and otherwise the library of `into` or of the publisher.
    - `into`: the tensors to fill. By default the first pull makes them.
    - `in_place`: reads straight into the tensors, so a failure may corrupt them. Otherwise they
      are copied from a buffer on `device` once all have arrived.
    - `serve`: lets other replicas pull from this one, even while a version is arriving.
    """

    def __init__(
        self,
        engine: Engine,
        source: Peer | Address | str | Sequence[Peer | Address | str],
        model: str,
        *,
        names: Iterable[str] | None = None,
        shards: Mapping[str, Cuts] | None = None,
        device: str = "host",
        library: Library | None = None,
        into: Mapping[str, Any] | None = None,
        in_place: bool = False,
        serve: bool = False,
    ) -> None:
        device = _tensors.parse_device(device, library)
        if not (into is None or isinstance(into, Mapping)):
            raise TypeError(f"`into` maps names to tensors, and is no {type(into).__name__}")
        if isinstance(names, str):
            raise TypeError("`names` is a list of names, not one name")
        cuts = {name: _slices.as_tuple(it) for name, it in (shards or {}).items()}
        request = Request(None if names is None else list(names), cuts, device, library, in_place)
        self._preparer = _Preparer(engine, request, into)
        self._receiver = Receiver(engine, model, self._preparer, serve)
        self._receiver.sources.use(source)

    def pull(
        self,
        version: str | int | None = None,
        *,
        newer: bool = False,
        wait: float = 0,
        progress: Callable[[int, int], object] | None = None,
    ) -> Weights:
        """Reads a version at bulk priority, or raises.

        - `version`: the one wanted. By default, the newest that is there.
        - `newer`: takes only a version that was published after the last one that this pulled.
        - `wait`: the seconds to wait for such a version to appear.
        - `progress`: called on this thread with the bytes that have arrived, and their total.
          Raising in it ends the pull.
        """
        with self._receiver.lock:
            self._preparer.review()  # Before the wait, so that it delays no version.
            found = self._receiver.find(version, newer, wait)
            self._receiver.run(found, progress)
            assert self._preparer.targets is not None
            return Weights(found.choice.version.name, self._preparer.targets.tensors())

    def withdraw(self) -> None:
        """Stops serving until the next pull. When it returns, the tensors may change."""
        self._receiver.withdraw()

    def close(self) -> None:
        """Stops serving, and lets go of the plan, the buffer and the tensors that it made."""
        with self._receiver.lock:
            self._receiver.close()
            self._preparer.targets = None

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def pull(
    engine: Engine,
    source: Peer | Address | str | Sequence[Peer | Address | str],
    model: str,
    *,
    version: str | int | None = None,
    wait: float = 0,
    names: Iterable[str] | None = None,
    shards: Mapping[str, Cuts] | None = None,
    device: str = "host",
    library: Library | None = None,
    into: Mapping[str, Any] | None = None,
    in_place: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Weights:
    """Reads one version, or raises. The keywords are those of `Replica` and its `pull`."""
    if in_place and into is None:
        raise InvalidArgumentError("`in_place` needs the tensors as `into`")
    with Replica(
        engine,
        source,
        model,
        names=names,
        shards=shards,
        device=device,
        library=library,
        into=into,
        in_place=in_place or into is None,
    ) as replica:
        return replica.pull(version, wait=wait, progress=progress)


def describe(
    engine: Engine, source: Peer | Address | str | Sequence[Peer | Address | str], model: str
) -> Manifest:
    """The version of a model that a pull would get now, and its tensors."""
    sources = Sources(engine, model, will_read=False)
    sources.use(source)
    try:
        for choice in sources.await_choices(lambda _: True, wait=0):
            return Manifest(choice.version.name, choice.catalog().tensors)
        raise sources.explain(None)
    finally:
        sources.close()
