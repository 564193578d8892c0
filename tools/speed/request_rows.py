"""The targets for one request at a time, from its submit until the owner of the memory knows."""

from __future__ import annotations

import math
import sys
from functools import partial

from path_rows import Rows, named
from programs import LATENCY_US, Figures, Programs, UnmeasuredError, has_gpu
from rows import Line, Lines
from sampling import Contender, Sampler

LAYERS = 80


def wire_us(mib: float) -> float:
    """Over a p5's four NICs."""
    return mib * (8 << 20) / 400e3 + LATENCY_US


def peers(run: Programs, measure: str, *names: str) -> dict[str, Contender]:
    def figures(name: str) -> Figures:
        try:
            return run.one_request(measure, name)
        except UnmeasuredError as error:
            print(f"{name} did not run: {error}", file=sys.stderr)
            return {}

    return {name: partial(figures, name) for name in names if run.has_peers}


def peer_times(got: dict[str, Figures], key: str) -> str:
    times = {name: figures.get(key, math.nan) for name, figures in got.items()}
    return ", ".join(
        f"{name} did not run" if math.isnan(us) else f"{name} {us:,.0f} µs"
        for name, us in times.items()
    )


def trips(run: Programs, sample: Sampler) -> Lines:
    got = sample.median("trips", partial(run.scenario, "trips"))
    for key, what, most in (
        ("small", "2 KiB", 1),
        ("packed", "256 KiB packed, from a peer that has just sent", 1),
        ("packed_first", "256 KiB packed, from a peer that has not", 3),
    ):
        yield Line(
            f"One-way trips, {what}", str(most), f"{got[key]:.1f}", "", got[key] < most + 0.5
        )


def arrival(run: Programs, sample: Sampler) -> Lines:
    raw = {"busy_us": partial(run.raw_arrival, 0), "quiet_us": partial(run.raw_arrival, 2000)}
    got = sample.medians({"fanrail": partial(run.scenario, "arrival"), **raw})
    for key, when in ("busy_us", "back to back"), ("quiet_us", "after 2 ms of quiet"):
        ours, theirs = got["fanrail"][key], got[key]["us"]
        yield Line(
            f"A 4 KiB write's arrival, {when}",
            "within 1.5 times the raw loop" if key == "busy_us" else "",
            f"{ours:.1f} µs ({ours / theirs:.2f} times)",
            f"{theirs:.1f} µs",
            ours <= 1.5 * theirs if key == "busy_us" else None,
        )


def messages(run: Programs, sample: Sampler) -> Lines:
    fabrics = {"tcp": "", "efa": "efa-direct"}
    providers = {it: partial(run.scenario, f"messages-{it}", fabrics[it]) for it in fabrics}
    for provider, got in sample.medians(dict(providers)).items():
        for gap in 300, 2000, 20000:
            ours, socket = got[f"message_{gap}"], got[f"socket_{gap}"]
            yield Line(
                f"A message and its answer after {gap / 1e3:g} ms of quiet, `{provider}`",
                "3 times a socket, plus 100 µs",
                f"{ours:.0f} µs",
                f"{socket:.0f} µs",
                ours <= 3 * socket + 100,
            )


def scatter(run: Programs, sample: Sampler) -> Lines:
    for how, who in ("isolated", "the last two, on cores of their own"), ("crowded", "all of them"):
        name, raw = f"scatter-{how}", f"raw-{how}"
        got = sample.medians(
            {name: partial(run.scenario, name), raw: partial(run.raw_scatter, how)}
        )
        ours, wire = got[name]["scatter_us"], got[name]["wire_us"]
        yield Line(
            f"256 KiB to each of 63 peers, 4 x {run.gbps:g} Gbps, timing {who}",
            "1.3 times the wire's time, plus 50 µs",
            f"{ours:,.0f} µs ({ours / wire:.2f} times)",
            f"the wire {wire:,.0f} µs, a raw loop {got[raw]['us']:,.0f} µs",
            ours <= 1.3 * wire + 50,
        )


def first_transfer(run: Programs, sample: Sampler) -> Lines:
    ours = partial(run.one_request, "first", "fanrail-efa")
    got = sample.medians({"fanrail": ours, **peers(run, "first", "mooncake-efa", "nixl-efa")})
    us, mooncake = got.pop("fanrail")["us"], got.get("mooncake-efa", {}).get("us", math.nan)
    yield Line(
        "The first transfer to a new peer, with connecting and lookup",
        "a fifth of Mooncake's",
        f"{us:,.0f} µs",
        peer_times(got, "us"),
        None if math.isnan(mooncake) else us <= mooncake / 5,
    )


def requests(run: Programs, sample: Sampler) -> Lines:
    theirs = peers(run, "requests", "nixl-efa", "mooncake-efa")
    got = sample.medians({"fanrail": partial(run.handover, "idle"), **theirs})
    for cell, us in got.pop("fanrail").items():
        page, mib = cell.split()
        wire = wire_us(int(mib))
        beside = f"; {peer_times(got, mib)}" if page == "8192" and got else ""
        yield Line(
            f"A {'GPU' if has_gpu() else 'host'} request of {mib} MiB, {named(page)} pages",
            "1.1 times the wire's time, plus 60 µs" if has_gpu() else "",
            f"{us:,.0f} µs ({us / wire:.2f} times)",
            f"the wire {wire:,.0f} µs{beside}",
            us <= 1.1 * wire + 60 if has_gpu() else None,
        )


def beside_model(run: Programs, sample: Sampler) -> Lines:
    got = sample.median("fanrail", partial(run.handover, "beside"))
    for key, us in got.items():
        match key.split():
            case kernel, page, mib, "auto":
                direct, packed = (got[f"{kernel} {page} {mib} {it}"] for it in ("direct", "packed"))
                ratio = us / min(direct, packed)
                yield Line(
                    f"`auto` beside kernels of {kernel} ms, {mib} MiB of {named(page)} pages",
                    "within 1.2 times the better forced path",
                    f"{us:,.0f} µs ({ratio:.2f} times)",
                    f"direct {direct:,.0f} µs, packed {packed:,.0f} µs",
                    ratio <= 1.2,
                )
            case kernel, "beside":
                alone = got[f"{kernel} alone"]
                yield Line(
                    f"p99 of the model's steps meanwhile, kernels of {kernel} ms",
                    "within 10%",
                    f"{us / 1e3:.2f} ms ({us / alone - 1:+.1%})",
                    f"{alone / 1e3:.2f} ms alone",
                    us <= 1.1 * alone,
                )


def layer_by_layer(run: Programs, sample: Sampler) -> Lines:
    wire = wire_us(320 / LAYERS)
    for cell, us in sample.median("fanrail", partial(run.handover, "layers")).items():
        page, path, later_steps = cell.split()
        is_last = later_steps == "0"
        then = "" if is_last else ", while more kernels follow"
        yield Line(
            f"Time left after the last layer's kernel, {named(page)} pages, `{path}`{then}",
            "that layer's wire time, plus 150 µs" if is_last else "",
            f"{us:,.0f} µs",
            f"{wire:.0f} µs",
            us <= wire + 150 if is_last else None,
        )


HOST_ROWS: Rows = {"trips": trips, "arrival": arrival, "messages": messages, "scatter": scatter}
PYTHON_ROWS: Rows = {"first-transfer": first_transfer, "requests": requests}
GPU_ROWS: Rows = {"beside-model": beside_model, "layer-by-layer": layer_by_layer}
