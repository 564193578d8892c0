#!/usr/bin/env python3
"""Measures FanrailConnector beside NixlConnector, with real vLLM servers over soft-efa."""

import argparse
import contextlib
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "tests/vllm"))

import models  # type: ignore[import-not-found]  # noqa: E402
import servers  # type: ignore[import-not-found]  # noqa: E402

#: Otherwise vLLM posts usage statistics, and aims a socket at a public server to learn its address.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
OURS, NIXL, IDEAL = "FanrailConnector", "NixlConnector", "IdealConnector"
#: The cache of one of Llama 3 70B's eight ranks: a block of 32 tokens has 16 KiB in each layer.
LAYERS, TOKEN_BYTES, NICS = 80, 512, 4
#: So that the wire needs a millisecond for 1,000 tokens.
NIC_GBPS = LAYERS * TOKEN_BYTES * 8 / 1000 / NICS
TIMING_FLAGS = (
    "--max-model-len 32768 --max-num-batched-tokens 8192 --no-enable-prefix-caching "
    f"--kv-cache-memory-bytes {36_000 * LAYERS * TOKEN_BYTES} "
    "--worker-extension-cls stopwatch.Stopwatch"
).split()


@contextlib.contextmanager
def pair(connector: str, model: Path, flags: list[str], **more: str) -> Iterator[list[Any]]:
    """A prefill and a decode server."""
    paths = [HERE, ROOT / "tests/vllm", os.environ.get("PYTHONPATH", "")]
    env = more | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    if connector == NIXL:
        env |= {"FI_PROVIDER": "efa", "FI_EFA_ENABLE_SHM_TRANSFER": "0"}
        # Each of its writes has immediate data, so the null wire would copy its pages alone.
        env["SOFT_EFA_MESSAGE_KIB"] = "0"
        env |= {"LD_PRELOAD": str(ROOT / "build/libfabric/lib/libfabric.so.1")}

    def server(role: str) -> Any:
        name, options = f"measure-{connector}-{role}", {"model": model, "fabric": "efa", "env": env}
        if connector == NIXL:
            return servers.nixl(name, role, "LIBFABRIC", *flags, **options)
        transfer = {"kv_connector": connector, "kv_role": role}
        if connector == IDEAL:
            transfer["kv_connector_module_path"] = "ideal"
        return servers.Server(name, transfer, *flags, **options)

    with servers.running(server("kv_producer"), server("kv_consumer")) as both:
        yield both


@contextlib.contextmanager
def proxy(both: list[Any], *flags: str) -> Iterator[int]:
    port = servers.free_port()
    command = [sys.executable, str(HERE / "proxy.py"), f"--port={port}", *flags]
    command += [f"--prefill=127.0.0.1:{both[0].port}", f"--decode=127.0.0.1:{both[1].port}"]

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            servers.eventually(is_listening)
            yield port
        finally:
            process.kill()


def hand_over(port: int, both: list[Any], length: int, seed: int) -> None:
    decode = both[1]
    before = decode.prompt_tokens()[1]
    body = json.dumps({"prompt": servers.tokens(length, seed), "max_tokens": 1}).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
    time.sleep(0.1)  # Prefill's part ends after the answer, and asking for metrics would slow it.
    servers.eventually(lambda: decode.prompt_tokens()[1] - before >= length - 1, 20)
    both[0].wait_until_all_blocks_are_free()


def timings(port: int, both: list[Any], length: int, runs: int, scatters: bool) -> dict[str, float]:
    """Medians in milliseconds, after two requests that connect and warm up."""
    rows = []
    for run in range(-2, runs):
        for seed, server in enumerate(both if scatters else []):
            server.probe("scatter", f"{seed} {run}")
        hand_over(port, both, length, run)
        replies = [it.post("collective_rpc", {"method": "read_watch"}) for it in both]
        prefill, decode = (json.loads(it["results"][0]) for it in replies)
        halves = {it: prefill[it] + decode[it] for it in ("worker", "scheduler")}
        gap = decode["first step began"] - prefill["last step ended"]
        loading = decode["first step began"] - decode["request arrived"]
        rows.append({"gap": gap, "loading": loading, **halves, "both": sum(halves.values())})
    return {name: 1000 * statistics.median(it[name] for it in rows[2:]) for name in rows[0]}


def measure_time(folder: Path, runs: int, scatters: bool) -> None:
    shape = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 32768}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    model = models.save(models.llama(num_hidden_layers=LAYERS, **shape, **heads), folder)
    print("| Connector | Tokens | Between steps | In decode | Worker's calls | All calls |")
    print("|---" * 6 + "|")
    wire = {"SOFT_EFA_GBPS": str(NIC_GBPS), "SOFT_EFA_NULL_WIRE": "1"}
    for connector in NIXL, OURS, IDEAL:
        with pair(connector, model, TIMING_FLAGS, **wire) as both:
            for server in both:
                server.probe("start_watch")
            for flags in [[], ["--at-once"]] if connector == OURS else [[]]:
                with proxy(both, *flags) as port:
                    for length in 1000, 8000, 32000:
                        row = timings(port, both, length, runs, scatters)
                        figures = " | ".join(
                            f"{row[it]:.2f}" for it in ("gap", "loading", "worker", "both")
                        )
                        print(
                            f"| {' '.join([connector, *flags])} | {length} | {figures} |",
                            flush=True,
                        )


def measure_bytes(folder: Path, families: list[str]) -> None:
    print(f"| Model | {OURS}, bytes | {NIXL} |\n|---|---|---|")
    for family in families:
        model, sizes = models.save(getattr(models, family)(), folder / family), []
        for connector, prefix in (OURS, "fanrail"), (NIXL, "nixl"):
            with pair(connector, model, models.FLAGS[family]) as both, proxy(both) as port:
                hand_over(port, both, 500, 0)
                sizes.append(both[1].metric(f"{prefix}_bytes_transferred_sum"))
        print(f"| {family} | {sizes[0]:,.0f} | {sizes[1]:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "bytes"])
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--scatter", action="store_true", help="no two blocks are neighbours")
    parser.add_argument("--models", nargs="+", choices=models.FLAGS, default=models.FLAGS)
    options = parser.parse_args()
    os.environ.update(OFFLINE, HF_HUB_OFFLINE="1", VLLM_TARGET_DEVICE="cpu")
    os.environ.setdefault("FI_EFA_USE_DATA_PATH_DIRECT", "0")
    os.environ["FANRAIL_SECRET"] = secrets.token_hex(32)
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "time":
            measure_time(Path(folder), options.runs, options.scatter)
        else:
            measure_bytes(Path(folder), options.models)


if __name__ == "__main__":
    main()
