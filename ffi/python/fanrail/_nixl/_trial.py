"""A program that tries one NIXL with our back end. A NIXL of another layout may crash it.

It imports only NIXL's native module, so it needs neither PyTorch nor a GPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import pathlib
import sys
import time
from collections.abc import Callable
from typing import Any

#: The entries in the virtual table of ffi/nixl/plugin/nixl.hpp. The destructor has two.
VIRTUAL_FUNCTIONS = 27

PATIENCE_S = 20


def load(path: str) -> Any:
    # NIXL imports NumPy, which may be where an isolated Python does not look.
    sys.path += filter(None, os.environ.get("NIXL_TRIAL_PATH", "").split(os.pathsep))
    spec = importlib.util.spec_from_file_location("_bindings", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def locate() -> None:
    paths = (
        it.split(maxsplit=5)[-1] for it in pathlib.Path("/proc/self/maps").read_text().splitlines()
    )
    print(next(it for it in paths if pathlib.Path(it).name.startswith("libnixl.so")))


def count_virtual_functions(library: str) -> int:
    """Each of NIXL's own plug-ins has the base class's virtual table. POSIX needs no driver."""
    plugins = pathlib.Path(library).with_name("plugins").glob("libplugin_*")
    for path in [*sorted(plugins, key=lambda it: "POSIX" not in it.name), library]:
        with contextlib.suppress(OSError, AttributeError):
            table = ctypes.CDLL(str(path))["_ZTV17nixlBackendEngine"]
            symbol = ctypes.POINTER(ctypes.c_uint64)()
            ctypes.CDLL(None).dladdr1(table, (ctypes.c_void_p * 4)(), ctypes.byref(symbol), 1)
            # An `Elf64_Sym` ends with the symbol's size, and the table starts with two other words.
            return int(symbol[2]) // 8 - 2
    sys.exit("none of its own plug-ins can be loaded, so there is nothing to compare with")


def wait(what: str, condition: Callable[[], object]) -> Any:
    end = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > end:
            sys.exit(f"{what} did not come in {PATIENCE_S} s")
        time.sleep(0.001)
    return value


class Side:
    def __init__(self, nixl: Any, name: str, backend: str, parameters: dict[str, str]) -> None:
        self.nixl, self.agent = nixl, nixl.nixlAgent(name, nixl.nixlAgentConfig())
        self.backend = self.agent.createBackend(backend, parameters)
        self.memory = ctypes.create_string_buffer(name[0].encode() * 64, 64)
        self.address = ctypes.addressof(self.memory)
        self.registered = nixl.nixlRegDList(nixl.DRAM_SEG, [(self.address, 64, 0, "info")])
        self.agent.registerMem(self.registered, [])

    def pieces(self, *offsets: int) -> Any:
        rows = [(self.address + it, 8, 0) for it in offsets]
        return self.nixl.nixlXferDList(self.nixl.DRAM_SEG, rows)

    def notifications(self) -> dict[str, list[bytes]]:
        return dict(self.agent.getNotifs({}, []))

    def move(self, operation: Any, ours: Any, theirs: Any, notification: str) -> None:
        request = self.agent.createXferReq(operation, ours, theirs, "second", notification, [])
        self.agent.postXferReq(request, "")
        wait(
            "the end of a request",
            lambda: self.agent.getXferStatus(request) == self.nixl.NIXL_SUCCESS,
        )
        self.agent.releaseXferReq(request)


def exchange(nixl: Any, backend: str, parameters: dict[str, str]) -> tuple[Side, Side]:
    first, second = (Side(nixl, it, backend, parameters) for it in ("first", "second"))
    first.agent.loadRemoteMD(second.agent.getLocalMD())
    first.agent.makeConnection("second", [])
    first.move(nixl.NIXL_WRITE, first.pieces(0, 16), second.pieces(24, 8), "written")
    first.move(nixl.NIXL_READ, first.pieces(56), second.pieces(0), "")
    return first, second


def try_transfer(nixl: Any, backend: str) -> None:
    # A running server may have the metrics' port.
    first, second = exchange(nixl, backend, {"metrics": "off"})
    if wait("the notification", second.notifications) != {"first": [b"written"]}:
        sys.exit("the notification is wrong")
    if (first.memory.raw[::8], second.memory.raw[::8]) != (b"fffffffs", b"sfsfssss"):
        sys.exit("the requests succeeded, but their bytes did not arrive")
    for side in first, second:
        side.agent.deregisterMem(side.registered, [])


def try_layout(nixl: Any, library: str) -> None:
    """Makes every call that the back end serves, and compares what it was given."""
    if (count := count_virtual_functions(library)) != VIRTUAL_FUNCTIONS:
        sys.exit(f"its back ends have {count} virtual functions, and ours has {VIRTUAL_FUNCTIONS}")
    first, second = exchange(nixl, "FANRAIL", parameters := {"trial": "layout"})
    agent, files = first.agent, nixl.nixlRegDList(nixl.FILE_SEG, [(0, 0, 0, "path")])
    agent.genNotif("second", "alone", [])
    answers = (
        agent.getBackendParams(first.backend),
        agent.getPluginParams("FANRAIL")[0].get("provider"),
        agent.queryMem(files, first.backend),
    )
    if answers != ((parameters, ["DRAM_SEG", "VRAM_SEG", "FILE_SEG"]), "", [{"size": "15"}]):
        sys.exit(f"it read the back end's answers as {answers!r}")
    agent.invalidateRemoteMD("second")
    agent.deregisterMem(first.registered, [])

    def span(side: Side, offset: int, size: int) -> str:
        return f"Range {{ address: {side.address + offset}, len: {size}, device: 0 }}"

    def pieces(side: Side, memory: int, *offsets: int) -> str:
        return ", ".join(
            f"Descriptor {{ range: {span(side, it, 8)}, memory: {memory} }}" for it in offsets
        )

    def prepare(direction: str, ours: list[int], theirs: list[int]) -> str:
        lists = f"ours: [{pieces(first, 11, *ours)}], theirs: [{pieces(second, 13, *theirs)}]"
        return f'Prepare {{ agent: "second", direction: {direction}, {lists} }}'

    remote = f'kind: Host, range: {span(second, 0, 64)}, description: "some memory"'
    seen = {it.decode() for it in first.notifications().get("calls", [])}
    for call in [
        'Create("FANRAIL", "first")',
        f'Register {{ kind: Host, range: {span(first, 0, 64)}, info: "info" }}',
        "LoadLocal(11)",
        'AddAgent { agent: "second", description: "an agent" }',
        f'LoadRemote {{ agent: "second", {remote} }}',
        'Connect("second")',
        prepare("Write", [0, 16], [24, 8]),
        prepare("Read", [56], [0]),
        'Post(14, Some("written"))',
        "Post(14, None)",
        "Check(14)",
        "Release(14)",
        'Notify { agent: "second", text: "alone" }',
        'QueryFile(File, "path")',
        "Unload(13)",
        'RemoveAgent("second")',
        "Deregister(11)",
    ]:
        if call not in seen:
            sys.exit(f"the back end did not get the call {call}")


if __name__ == "__main__":
    mode, bindings, *rest = sys.argv[1:]
    trials: dict[str, Callable[..., None]] = {
        "locate": lambda _: locate(),
        "layout": try_layout,
        "transfer": try_transfer,
    }
    trials[mode](load(bindings), *rest)
