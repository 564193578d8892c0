"""Pulls version after version by one plan, and can serve each on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fanrail._errors import InvalidArgumentError, NotFoundError, StaleRegionError, TimedOutError
from fanrail._fanrail import Engine
from fanrail.weights import _parts, _plan, _tensors
from fanrail.weights._copies import Samples
from fanrail.weights._fetch import Fetch, Hooks, Routes
from fanrail.weights._manifest import Catalog, Version, name_of
from fanrail.weights._memory import Memory
from fanrail.weights._offer import IndexText, Offer
from fanrail.weights._parts import Slot
from fanrail.weights._plan import Block, Plan
from fanrail.weights._sources import Choice, Sources
from fanrail.weights._watch import Watch


class Landing(Protocol):
    """What is wanted of a model, and the memory in which it arrives."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    @property
    def memory(self) -> Memory:
        """Made on first use, so nothing is allocated for tensors that no source has."""

    def begin(self, block: Block) -> None:
        """Called before a block's first byte lands, while earlier blocks travel."""

    def finish(self) -> None:
        """Called once the whole version is there."""

    def watch(self) -> Watch | None: ...


class Pull(NamedTuple):
    """A version that has been found and planned for."""

    choice: Choice
    catalog: Catalog
    landing: Landing
    plan: Plan


class Receiver:
    def __init__(
        self, engine: Engine, model: str, prepare: Callable[[Catalog], Landing], serve: bool
    ) -> None:
        """`prepare` gives the same landing again for as long as that suits the catalog."""
        self._engine, self._model, self._prepare = engine, model, prepare
        self._offer, self._will_serve = Offer(engine, model), serve
        self.sources = Sources(engine, model, own_prefix=self._offer.prefix)
        self.lock = threading.RLock()
        self._have: Version | None = None
        self._last: Pull | None = None
        # What is made from the last pull's plan, and used again.
        self._routes: Routes | None = None
        self._samples: Samples | None = None
        self._index: IndexText | None = None

    def find(self, version: str | int | None, newer: bool, wait: float) -> Pull:
        if wait is None or not wait >= 0:
            raise InvalidArgumentError(f"`wait` is a number of seconds, not {wait!r}")
        name, have = None if version is None else name_of(version), self._have if newer else None

        def is_wanted(choice: Choice) -> bool:
            is_new = not have or (
                choice.version.stamp > have.stamp and have.stamp not in choice.stamps
            )
            return is_new and name in (None, choice.version.name)

        gap = None
        for choice in self.sources.await_choices(is_wanted, wait):
            last = self._last
            is_same = last is not None and _digests(last.choice) == _digests(choice)
            catalog = last.catalog if last and is_same else choice.catalog()
            if last and not is_same and catalog == last.catalog:
                catalog = last.catalog
            try:
                landing = self._prepare(catalog)
            except NotFoundError as error:
                raise NotFoundError(f"{self._label(choice)} {error}") from None
            if last and is_same and landing is last.landing:
                return Pull(choice, catalog, landing, last.plan)
            try:
                plan = Plan(landing.slots, _plan.cells_of(landing.slots), choice.indexes)
                return Pull(choice, catalog, landing, plan)
            except NotFoundError as error:
                gap = NotFoundError(f"in {self._label(choice)}, {error}")
                if choice.is_from_publishers:
                    raise gap from None
        why = gap or self.sources.explain(name)
        if wait and isinstance(why, NotFoundError | ConnectionError):
            what = "newer version" if have else "version" if name is None else f"version {name!r}"
            raise TimedOutError(f"no {what} of {self._model!r} came in {wait:g} s: {why}")
        if have and isinstance(why, NotFoundError):
            raise NotFoundError(f"no version is newer than {have.name!r}: {why}")
        raise why

    def _label(self, choice: Choice) -> str:
        return f"version {choice.version.name!r} of {self._model!r}"

    def _adopt(self, pull: Pull) -> Routes:
        """Stops serving the last version, and keeps of its pull what this one can use."""
        last, memory = self._last, pull.landing.memory
        is_same_plan = last is not None and last.plan is pull.plan
        samples = self._samples if is_same_plan else None
        if pull.choice.is_from_publishers:
            samples = samples or Samples(self._engine, pull.plan, pull.choice.base)
            samples.compare(pull.choice.base)
        self._offer.withdraw()
        if last is not None and last.landing is not pull.landing:
            last.landing.memory.release(everything=True)
        if last is None or last.landing is not pull.landing or last.catalog is not pull.catalog:
            self._index = None
        if self._routes is None or not is_same_plan:
            self._routes = Routes(pull.plan, memory.places)
        self._last, self._samples = pull, samples
        self.sources.forget_unused()
        self._routes.keep_only(self.sources.indexes)
        return self._routes

    def run(
        self,
        pull: Pull,
        progress: Callable[[int, int], object] | None = None,
        on_block: Callable[[Block], object] | None = None,
    ) -> None:
        landing, plan, status = pull.landing, pull.plan, None
        landed = reported = 0

        def on_bytes(more: int) -> None:
            nonlocal landed, reported
            landed += more
            if progress is not None and landed > reported:
                progress(reported := landed, plan.size)

        try:
            routes, memory = self._adopt(pull), landing.memory
        except StaleRegionError as error:
            raise self._withdrawn(pull.choice) from error
        try:
            _tensors.synchronize(memory.devices)
            regions = memory.register()
            if self._will_serve:
                self._index = self._index or _parts.index_of(pull.catalog, landing.slots, memory)
                blocks = plan.digest, len(plan.blocks)
                status = self._offer.open(pull.choice.version, self._index, memory, plan=blocks)
            if progress is not None:
                progress(0, plan.size)
            failure, hooks = None, Hooks(landing.begin, on_bytes, on_block)
            while True:
                fetch = Fetch(self.sources, pull.choice, routes, regions, status, hooks)
                if not (cells := fetch.run()):
                    break
                # Other sources may have the rest between them, though none has a whole block.
                failure, status = failure or fetch.error, None
                routes = self._plan_again(pull, cells, failure, fetch.error is not None)
            memory.check()
            landing.finish()
            self._have = pull.choice.version
            if self._will_serve:
                self._offer.complete(landing.watch())
        except BaseException as error:
            self._offer.withdraw()
            memory.release()
            if isinstance(error, Exception):
                memory.check()  # A resize closes our regions, and that error would blame a source.
            raise
        if not self._will_serve:
            memory.release()

    def _plan_again(
        self, pull: Pull, cells: Sequence[_plan.Cell], failure: Exception | None, is_news: bool
    ) -> Routes:
        views = [it for it in self.sources.views if it.is_complete and pull.choice.admits(it)]
        try:
            if is_news:
                indexes = {it.header.digest: it.index for it in views}
                return Routes(Plan(pull.landing.slots, cells, indexes), pull.landing.memory.places)
        except NotFoundError:
            pass
        if failure is None:
            raise InvalidArgumentError(
                f"the sources of {self._label(pull.choice)} disagree on its tensors"
            )
        if isinstance(failure, NotFoundError | StaleRegionError):
            raise self._withdrawn(pull.choice) from failure
        raise failure

    def _withdrawn(self, choice: Choice) -> StaleRegionError:
        return StaleRegionError(f"{self._label(choice)} was withdrawn, or changed, during the pull")

    def serve(self, version: Version, catalog: Catalog, landing: Landing) -> None:
        """Until the first pull, serves a version that reached the landing in some other way."""
        index = _parts.index_of(catalog, landing.slots, landing.memory)
        self._offer.open(version, index, landing.memory)

    def withdraw(self) -> None:
        with self.lock:
            self._offer.withdraw()

    def close(self) -> None:
        with self.lock:
            self._offer.close()
            if self._last is not None:
                self._last.landing.memory.release(everything=True)
            self._last = self._routes = self._samples = self._index = None
            self.sources.close()


def _digests(choice: Choice) -> list[str]:
    return [it.header.digest for it in choice.base]
