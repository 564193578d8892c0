"""Starts each measuring program once, and reads its figures."""

from __future__ import annotations

import json
import math
import os
import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NULL_WIRE = {"SOFT_EFA_NULL_WIRE": "1", "FI_EFA_USE_DATA_PATH_DIRECT": "0"}
LATENCY_US = 8
P5_NICS = {"SOFT_EFA_GBPS": "100", "SOFT_EFA_MOPS": "1"}
P5_WIRE = P5_NICS | {"SOFT_EFA_LATENCY_US": str(LATENCY_US)}
HANG_SECONDS = 300
QUICK_HANG_SECONDS = 45

Figures = dict[str, float]


class UnmeasuredError(Exception):
    """A program is missing, failed, hung or printed no figures."""


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


def found(path: Path) -> str:
    if not path.exists():
        raise UnmeasuredError(f"{path} is missing; see tools/speed/README.md")
    return str(path.absolute())


def output(command: list[str], variables: dict[str, str], limit: float) -> str:
    # Settings left in the caller's shell would change what a row measures.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SOFT_EFA_", "FANRAIL_"))}
    with subprocess.Popen(
        command,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            raise UnmeasuredError(f"{command[0]} did not end in {limit:.0f} s") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        last_words = [text.strip().splitlines()[-1] for text in (stderr, stdout) if text.strip()]
        raise UnmeasuredError(f"exit {process.returncode}: {'; '.join(last_words)}")
    return stdout


def numbers(text: str) -> Figures:
    """Those of one JSON object. A null is a figure that had no samples, and meets no target."""
    try:
        fields = json.loads(text).items()
    except json.JSONDecodeError:
        raise UnmeasuredError(f"expected one line of JSON, not {text[:200]!r}") from None
    return {
        name: math.nan if value is None else float(value)
        for name, value in fields
        if isinstance(value, int | float | None)
    }


@dataclass(frozen=True)
class Programs:
    fanrail: Path
    scenarios: Path
    submit: Path
    rawwrite: Path
    soft_efa: Path
    libfabric: Path
    peer_python: str | None
    peer_env: Path | None
    seconds: float
    gbps: float
    is_quick: bool
    #: Whether NIXL and Mooncake run.
    has_peers: bool

    def _output(self, command: list[str], variables: dict[str, str]) -> str:
        limit = QUICK_HANG_SECONDS if self.is_quick else HANG_SECONDS
        return output(command, variables, limit + 3 * self.seconds)

    def _emulated(self) -> dict[str, str]:
        libraries = {"LD_PRELOAD": found(self.soft_efa), "FANRAIL_LIBFABRIC": found(self.libfabric)}
        return NULL_WIRE | libraries

    def _library_path(self) -> dict[str, str]:
        """Makes a program that is linked to libfabric run the one that fanrail loads."""
        folders = [os.path.dirname(found(self.libfabric)), os.environ.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}

    def _bench_lines(self, flags: str, variables: dict[str, str]) -> str:
        command = [found(self.fanrail), "bench", "--json", "--seconds", str(self.seconds)]
        return self._output(command + flags.split(), variables)

    def _bench(self, flags: str, variables: dict[str, str]) -> Figures:
        return numbers(self._bench_lines(flags, variables))

    def sweep(self, flags: str, variables: dict[str, str]) -> Figures:
        """Gbps by page size in bytes, over soft-efa unless the flags name another provider."""
        text = self._bench_lines(flags, self._emulated() | variables)
        return {f"{it['page_size']:.0f}": it["gbps"] for it in map(numbers, text.splitlines())}

    def bench_null_wire(self, flags: str, **soft_efa: object) -> Figures:
        settings = {f"SOFT_EFA_{name.upper()}": str(value) for name, value in soft_efa.items()}
        return self._bench(f"--provider efa --no-verify {flags}", self._emulated() | settings)

    def bench_tcp(self, flags: str) -> Figures:
        chosen = {"FANRAIL_LIBFABRIC": found(self.libfabric)} if self.libfabric.exists() else {}
        return self._bench(f"--provider tcp {flags}", chosen)

    def scenario(self, name: str, fabric: str = "efa-direct") -> Figures:
        settings = {"SOFT_EFA_GBPS": str(self.gbps), "FANRAIL_FABRIC": fabric}
        # The scenarios use host memory, and each of their processes would otherwise start CUDA.
        settings["CUDA_VISIBLE_DEVICES"] = ""
        return numbers(self._output([found(self.scenarios), name], self._emulated() | settings))

    def raw_loop(self, fabric: str, batch: int) -> Figures:
        command = [found(self.rawwrite), "bench", fabric, "4", str(batch)]
        text = self._output(command, self._emulated() | self._library_path())
        if not (match := re.search(r"stream +(\d+)", text)):
            raise UnmeasuredError(f"rawwrite printed no stream figure: {text!r}")
        return {"ns": float(match[1])}

    def raw_arrival(self, gap_us: int) -> Figures:
        rounds = "100" if gap_us else "1000"
        return self._raw_latency("arrival", "4096", str(gap_us), rounds)

    def raw_scatter(self, placement: str) -> Figures:
        return self._raw_latency("scatter", "63", str(256 << 10), placement)

    def _raw_latency(self, name: str, *arguments: str) -> Figures:
        command = [found(self.rawwrite), name, "efa-direct", *arguments]
        wire = {"SOFT_EFA_GBPS": str(self.gbps), "SOFT_EFA_LATENCY_US": str(LATENCY_US)}
        text = self._output(command, self._emulated() | self._library_path() | wire)
        if not (match := re.search(r"arrival +(\d+)", text)):
            raise UnmeasuredError(f"rawwrite printed no arrival figure: {text!r}")
        return {"us": float(match[1]) / 1e3}

    def submit_ns(self) -> Figures:
        command = [found(self.submit), "--bench", "--noplot", "--output-format", "bencher"]
        with tempfile.TemporaryDirectory() as home:
            # Without a home, criterion asks cargo for one.
            text = self._output(command, {"CRITERION_HOME": home})
        if not (lines := re.findall(r"test submit/(\S+) \.\.\..*?bench: +([\d,]+)", text, re.S)):
            raise UnmeasuredError(f"criterion printed no figures: {text!r}")
        return {name: float(time.replace(",", "")) for name, time in lines}

    def _python(self, script: str, arguments: list[str], variables: dict[str, str]) -> Figures:
        if not self.peer_python:
            raise UnmeasuredError("it needs --peer-python")
        command = [self.peer_python, str(ROOT / "tools/peers" / script), *arguments]
        if self.peer_env:
            command = ["bash", "-c", 'source "$0" && exec "$@"', found(self.peer_env), *command]
        return numbers(self._output(command, variables))

    def matmul(self, variables: dict[str, str]) -> Figures:
        return self._python("matmul.py", [], self._emulated() | variables)

    def handover(self, measure: str) -> Figures:
        flags = ["--device", "cuda:0" if has_gpu() else "host"]
        flags += ["--rounds", "7" if self.is_quick else "31"]
        return self._python("handover.py", [measure, *flags], self._emulated() | P5_WIRE)

    def one_request(self, measure: str, name: str) -> Figures:
        variables = {"SOFT_EFA_LIB": found(self.soft_efa)} | self._library_path() | P5_WIRE
        if name == "nixl-efa":
            # On the verbs path it aborts at large requests. The device must then not nap for long.
            variables |= {"FI_EFA_USE_DATA_PATH_DIRECT": "1", "SOFT_EFA_NAP_US": "10"}
        return self._python("one_request.py", [measure, name], variables)

    def peer(self, name: str, page_size: str, flags: str = "", **soft_efa: str) -> Figures:
        command = ["--json", "--peer", name, "--page-size", page_size, *flags.split()]
        command += ["--seconds", str(self.seconds)]
        variables: dict[str, str] = {}
        if name.endswith("-efa"):
            command.append("--null-wire")
            variables = {"SOFT_EFA_LIB": found(self.soft_efa)} | self._library_path()
        return self._python("peer_bench.py", command, variables | soft_efa)
