#!/usr/bin/env python3
"""Times one KV hand-over at a time, from the writer's submit until the owner's ticket ends.

Both engines are in this process, since the kernels of two processes would take turns. Each figure
is in microseconds, and they are printed as one line of JSON.
"""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

LAYERS = 80
LAYER_BYTES = 8 << 20
QUIET_S = 0.002
WARM_UP = 2
#: For each round, the requests go on for this long, so that enough steps run beside them.
PHASE_S = 0.04
#: The side of a bf16 product whose kernel takes this long on an H100, and how many make a step.
KERNELS = {"0.2": (4096, 64), "1.6": (8192, 8), "13": (16384, 1)}

Figures = dict[str, float]


class Pair:
    """A writer and an owner, each with a pool of every layer's pages."""

    def __init__(self, device: str, rounds: int) -> None:
        self.fanrail, self.rounds = importlib.import_module("fanrail"), rounds
        gpus = [] if device == "host" else [0]
        owner, writer = (self.fanrail.Engine(provider="efa", gpus=gpus) for _ in range(2))
        self._cache, self._source = (
            it.alloc(device, LAYERS * LAYER_BYTES) for it in (owner, writer)
        )
        self._cache.publish_ticketed("kv", "write")
        self._to_owner, self._to_writer = (
            writer.connect(owner.address),
            owner.connect(writer.address),
        )
        self._remote, self._random = self._to_owner.region("kv"), np.random.default_rng(1)

    def layout(self, page: int, mib: int) -> Any:
        count = (mib << 20) // LAYERS // page
        src, dst = (self._random.permutation(LAYER_BYTES // page)[:count] for _ in range(2))
        return self.fanrail.Pages(page, src, dst, layers=(LAYERS, LAYER_BYTES, LAYER_BYTES))

    def hand_over(
        self, layout: Any, compute: Callable[[], None] = lambda: None, **options: Any
    ) -> tuple[float, float]:
        """The times of the submit and of the arrival. `compute` runs between them."""
        with self._to_writer.ticket() as ticket:
            # Uneven, so that the requests do not fall in step with the model's kernels.
            time.sleep(self._random.uniform(QUIET_S, 2 * QUIET_S))
            submitted = time.perf_counter()
            write = self._to_owner.write
            transfer = write(self._source, self._remote, layout, ticket=ticket.id, **options)
            compute()
            ticket.wait()
            arrived = time.perf_counter()
        transfer.wait()
        return submitted, arrived

    def median_us(self, measure: Callable[[], tuple[float, float]]) -> float:
        spans = [measure() for _ in range(WARM_UP + self.rounds)][WARM_UP:]
        return statistics.median(end - start for start, end in spans) * 1e6

    def request_us(self, page: int, mib: int, path: str | None = None) -> float:
        layout = self.layout(page, mib)
        return self.median_us(lambda: self.hand_over(layout, path=path))


class Model:
    """Matrix products on a stream. A step is one CUDA graph, so that Python has little to do."""

    def __init__(self, side: int, kernels: int) -> None:
        self.torch = torch = importlib.import_module("torch")
        self._factor = torch.randn(side, side, dtype=torch.bfloat16, device="cuda:0")
        self._product = self._factor @ self._factor
        self.stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.graph(self._graph):
            for _ in range(kernels):
                torch.mm(self._factor, self._factor, out=self._product)
        #: The name under which the steps that run now are kept in `steps_us`.
        self.phase = ""
        self.steps_us: dict[str, list[float]] = defaultdict(list)

    def mark(self, blocking: bool = False) -> Any:
        event = self.torch.cuda.Event(enable_timing=True, blocking=blocking)
        event.record(self.stream)
        return event

    def origin(self) -> tuple[float, Any]:
        """An event on the idle stream and its time, which tie the GPU's clock to ours."""
        tries = []
        for _ in range(5):
            before, event = time.perf_counter(), self.mark()
            event.synchronize()
            tries.append((time.perf_counter() - before, before, event))
        took, before, event = min(tries, key=lambda it: it[0])
        return before + took / 2, event

    def step(self) -> None:
        with self.torch.cuda.stream(self.stream):
            self._graph.replay()

    def _run(self, stop: threading.Event) -> None:
        ends, phase = deque([self.mark()]), self.phase
        while not stop.is_set():
            self.step()
            ends.append(self.mark(blocking=True))
            if len(ends) > 3:
                start = ends.popleft()
                ends[0].synchronize()
                # A step counts only if it lay wholly in one phase.
                if phase == self.phase:
                    self.steps_us[phase].append(start.elapsed_time(ends[0]) * 1e3)
                phase = self.phase
        self.stream.synchronize()

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,))
        thread.start()
        try:
            time.sleep(0.4)  # The GPU's clock settles under its power limit.
            yield
        finally:
            stop.set()
            thread.join()


def idle(device: str, rounds: int) -> Figures:
    """By page size and MiB, on an idle GPU."""
    pair = Pair(device, rounds)
    cells = [(page, mib) for page in (256, 1024, 8192, 65536) for mib in (5, 40, 320)]
    return {f"{page} {mib}": pair.request_us(page, mib) for page, mib in cells}


def beside(device: str, rounds: int) -> Figures:
    """By kernel, page size, MiB and path, and the p99 of the model's steps with and without."""
    # No other thread may call CUDA while a graph is captured, so the models come first.
    models = {name: Model(*shape) for name, shape in KERNELS.items()}
    pair, figures = Pair(device, rounds), {}
    for name, model in models.items():
        with model.running():
            # 320 MiB of the smallest pages would take the direct path a third of a second.
            for page, mib in (256, 5), (256, 40), (8192, 40), (8192, 320):
                model.phase, started = "beside", time.perf_counter()
                figures[f"{name} {page} {mib} auto"] = pair.request_us(page, mib)
                layout = pair.layout(page, mib)
                while time.perf_counter() - started < rounds * PHASE_S:
                    pair.hand_over(layout)
                model.phase = "alone"
                time.sleep(time.perf_counter() - started)
                model.phase = ""
                for path in "direct", "packed":
                    figures[f"{name} {page} {mib} {path}"] = pair.request_us(page, mib, path)
        for phase in "alone", "beside":
            figures[f"{name} {phase}"] = float(np.percentile(model.steps_us[phase], 99))
    return figures


def layers(device: str, rounds: int) -> Figures:
    """From the end of the last layer's kernel, by page size, path and the steps that follow it."""
    model = Model(KERNELS["0.2"][0], 2)
    pair = Pair(device, rounds)
    counter = pair.fanrail.Counter(device)

    def time_left(layout: Any, path: str, later_steps: int) -> tuple[float, float]:
        (origin, first), marks = model.origin(), []

        def compute() -> None:
            for layer in range(1, LAYERS + 1):
                model.step()
                if layer == LAYERS:
                    marks.append(model.mark())
                counter.advance(model.stream)
            for _ in range(later_steps):
                model.step()

        pace, required = (counter, counter.value, 1), None if path == "auto" else path
        _, arrived = pair.hand_over(layout, compute, layer_by_layer=pace, path=required)
        model.stream.synchronize()
        return origin + first.elapsed_time(marks[0]) / 1e3, arrived

    def median_us(page: int, path: str, later_steps: int) -> float:
        layout = pair.layout(page, 320)
        return pair.median_us(lambda: time_left(layout, path, later_steps))

    return {
        f"{page} {path} {later}": median_us(page, path, later)
        for page, path in ((8192, "auto"), (8192, "packed"), (256, "auto"))
        for later in (0, 8)
    }


def main() -> None:
    measures = {it.__name__: it for it in (idle, beside, layers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures, help="all but `idle` need a GPU and torch")
    parser.add_argument("--device", default="cuda:0", choices=("cuda:0", "host"))
    parser.add_argument("--rounds", type=int, default=21, help="for each figure (default: 21)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    print(json.dumps(measures[args.measure](args.device, args.rounds)))


if __name__ == "__main__":
    main()
