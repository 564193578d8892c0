"""Real vLLM servers on loopback, and the two proxies' ways of passing a request between them."""

import contextlib
import json
import os
import pathlib
import random
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

ROOT = pathlib.Path(__file__).resolve().parents[2]
MODEL = ROOT / "build/vllm/model"
LOGS = ROOT / "target/vllm/logs"
BLOCK, BLOCKS, LAYERS, PAGE_BYTES = 32, 20, 30, 48 << 10
START_S, PATIENCE_S = 1200, 300

ENV = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # With one rank, this saves a process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_SERVER_DEV_MODE": "1",
    "FANRAIL_PIN": "off",
}
#: Decode must not lose a frozen prefill by itself, or an abort would prove nothing.
PATIENT = {"FANRAIL_PEER_TIMEOUT": "600s"}
#: Rounding to bfloat16 differs with the batch and the ranks, and could change a greedy word.
FORCED_WORDS, BFLOAT16_TOLERANCE = {"allowed_token_ids": [500], "max_tokens": 16}, 0.1
DISCARDING = {"SOFT_EFA_DISCARD": "0:0,1:0,2:0,3:0"}
FLAGS = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 4 "
    f"--max-num-batched-tokens 128 --block-size {BLOCK} "
    f"--kv-cache-memory-bytes {BLOCKS * LAYERS * PAGE_BYTES} "
    "--gpu-memory-utilization 0.05 --worker-extension-cls probe.Probe --disable-uvicorn-access-log"
).split()


def prompt(word):
    """Only the pages of the first lines can tell decode the word. It takes two steps to prefill."""
    filler = "The harbour is quiet, and the ferry leaves at noon. "
    return f"{word.title()}! The secret word is {word}. {filler * 11}Again: the secret word is"


def eventually(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


def tokens(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(10, 4000), k=count)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Answer(NamedTuple):
    text: str
    logprobs: list[float]
    prompt_tokens: int
    tolerance: float = 1e-3

    @staticmethod
    def of(reply, choice=0):
        chosen = reply["choices"][choice]
        logprobs = chosen["logprobs"]["token_logprobs"]
        return Answer(chosen["text"], logprobs, reply["usage"]["prompt_tokens"])

    def matches(self, other):
        """One wrong page seldom changes a greedy word, but it does move the probabilities."""
        near = pytest.approx(other.logprobs, abs=other.tolerance)
        return self.text == other.text and self.logprobs == near


def blocks_for(answer):
    """Decode loads all of a prompt but its last token."""
    return -(-(answer.prompt_tokens - 1) // BLOCK)


class Server:
    """A server and its workers, in a process group of their own."""

    def __init__(self, name, transfer=None, *flags, fabric="tcp", env=None, model=MODEL, port=None):
        self.port, self.headers = port or free_port(), {}
        self.log = LOGS / f"{name}.log"
        self.env = {**os.environ, **ENV, "FANRAIL_PROVIDER": fabric, **(env or {})}
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", *FLAGS]
        command += ["--model", str(model), "--port", str(self.port), *flags]
        if transfer:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        if fabric == "efa":
            command.insert(0, ROOT / "scripts/with-soft-efa")
        LOGS.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )

    def _is_up(self):
        assert self.process.poll() is None, f"{self.log} ends:\n{self.log.read_text()[-6000:]}"
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(self.url("health"), timeout=PATIENCE_S).ok

    def wait(self):
        eventually(self._is_up, START_S)
        return self

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    @property
    def is_frozen(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    def kill(self):
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def url(self, path):
        return f"http://127.0.0.1:{self.port}/{path}"

    def post(self, path, body=None, timeout=PATIENCE_S):
        reply = requests.post(self.url(path), json=body, headers=self.headers, timeout=timeout)
        reply.raise_for_status()
        return reply.json() if reply.content else None

    def complete(self, text, params=None, timeout=PATIENCE_S, **fields):
        body = {"prompt": text, "max_tokens": 6, "temperature": 0, "logprobs": 0, **fields}
        return self.post("v1/completions", {**body, "kv_transfer_params": params}, timeout)

    def answer(self, text, params=None, **fields):
        return Answer.of(self.complete(text, params, **fields))

    def probe(self, method, *arguments):
        reply = self.post("collective_rpc", {"method": method, "args": list(map(str, arguments))})
        return [int(it) for it in reply["results"] if it is not None]

    def forget(self):
        """Afterwards, no page that an earlier request left can make an answer right."""
        self.wait_until_all_blocks_are_free()
        self.post("reset_prefix_cache")
        self.probe("spoil")

    def metric(self, name, **labels):
        families = text_string_to_metric_families(requests.get(self.url("metrics")).text)
        found = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"there is no metric {name} {labels}"
        return sum(found)

    def prompt_tokens(self):
        """How many have been computed here, and how many received, by vLLM's own count."""
        sources = "local_compute", "external_kv_transfer"
        return [self.metric("prompt_tokens_by_source_total", source=it) for it in sources]

    def bytes_moved(self):
        return self.metric("fanrail_bytes_transferred_sum")

    def wait_until_all_blocks_are_free(self, seconds=20):
        """Less than the lease of 30 s, so that its end cannot pass for a release."""
        eventually(lambda: self.metric("kv_cache_usage_perc") == 0, seconds)


@contextlib.contextmanager
def running(*servers):
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        yield [server.wait() for server in servers]


def native(name, role, *flags, policy="fail", extra=None, **options):
    transfer = {
        "kv_connector": "FanrailConnector",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": extra or {},
    }
    return Server(name, transfer, *flags, **options)


def nixl(name, role, backend, *flags, env=None, extra=None, **options):
    """vLLM's own NixlConnector, with the NIXL of the module path or else of build/nixl."""
    paths = [*sys.path, max((ROOT / "build/nixl").glob("[0-9]*"), default=ROOT)]
    library = next(it for top in paths for it in pathlib.Path(top).glob("nixl_cu*/_bindings*.so"))
    # Beside conda-forge's PyTorch, NIXL crashes unless its library is loaded first.
    (first := LOGS.with_name("load-nixl")).mkdir(parents=True, exist_ok=True)
    (first / "sitecustomize.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), **(env or {})}
    inherited = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    env["PYTHONPATH"] = os.pathsep.join([str(first), inherited, str(library.parents[1])])
    if backend == "FANRAIL":
        env["NIXL_PLUGIN_DIR"] = str(LOGS.with_name("nixl-plugins"))
        install = [sys.executable, "-m", "fanrail", "nixl", "install"]
        subprocess.run(install, env=os.environ | env, check=True)
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_connector_extra_config": {"backends": [backend], **(extra or {})},
    }
    return Server(name, transfer, *flags, env=env, **options)


def prefill_params(prefill, text, **fields):
    """The first half of what vLLM's proxy for NIXL and llm-d's sidecar do."""
    unknown = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    params = {"do_remote_decode": True, "do_remote_prefill": False, **unknown}
    return prefill.complete(text, params, **fields | {"max_tokens": 1})["kv_transfer_params"]


def check_hand_over(prefill, decode, text, expected, first_half=prefill_params, **fields):
    """Decode gives the right answer, from pages that it received and could not have had."""
    decode.forget()
    computed, received = decode.prompt_tokens()
    answer = decode.answer(text, first_half(prefill, text, **fields), **fields)
    assert answer.matches(expected), f"wrong answer: {answer}, not {expected}"
    eventually(lambda: decode.prompt_tokens() != [computed, received])
    now_computed, now_received = decode.prompt_tokens()
    assert now_computed - computed <= 1
    assert now_received - received >= expected.prompt_tokens - 1
    prefill.wait_until_all_blocks_are_free()


def alone(server, text, **fields):
    """What one server answers, when it computes all of the prompt itself."""
    server.forget()
    answer = server.answer(text, **fields)
    server.forget()
    return answer


def check_early_hand_over(prefill, decode, text, expected, **fields):
    """Both servers are called for one transfer_id. Decode has its blocks before prefill starts."""
    known = prefill_params(prefill, [7, 8, 9])
    decode.complete([7, 8, 9], known, max_tokens=1)
    prefill.forget()
    shared = {"transfer_id": str(uuid.uuid4())}

    def late_prefill():
        eventually(lambda: decode.metric("kv_cache_usage_perc") > 0, 20)
        prefill.complete(text, {"do_remote_decode": True, **shared}, max_tokens=1)

    with ThreadPoolExecutor() as pool:
        started = []

        def first_half(*_, **__):
            started.append(pool.submit(late_prefill))
            return known | shared

        check_hand_over(prefill, decode, text, expected, first_half, **fields)
        started[0].result()


def check_abort(prefill, decode, text, expected, **fields):
    """Both sides get their blocks back though prefill is frozen. Both must be `PATIENT`."""
    check_hand_over(prefill, decode, text, expected, **fields)
    decode.forget()
    body = {"prompt": text, "stream": True, "kv_transfer_params": prefill_params(prefill, text)}
    prefill.signal(signal.SIGSTOP)
    try:
        with requests.post(decode.url("v1/completions"), json=body, stream=True):
            eventually(lambda: decode.metric("kv_cache_usage_perc") > 0)
        decode.wait_until_all_blocks_are_free()
        decode.probe("spoil")
    finally:
        prefill.signal(signal.SIGCONT)
    prefill.wait_until_all_blocks_are_free()
    assert set(decode.probe("pages_written")) == {0}
    check_hand_over(prefill, decode, text, expected, **fields)
