"""One side of the drop-in, with memory that a test can see even while that side is frozen."""

import ctypes
import mmap
import os
import secrets
import tempfile

import numpy as np
import pytest

from fanrail.mooncake import TransferEngine

PROTOCOL = "tcp" if os.environ.get("FANRAIL_PROVIDER", "tcp") == "tcp" else "rdma"
SIZE = 1 << 20
#: A process may have 65,530 mappings, and a test has up to two `Mirrored` nodes in one.
COPIES = 20_000
MAP_FIXED = 0x10

INVALID_ARGUMENT, OUT_OF_RANGE, INVALID_ADDRESS, NOT_FOUND, ALREADY_EXISTS = range(-3, -8, -1)
QUEUE_FULL, LIMIT_EXCEEDED, PEER_LOST, PEER_RESTARTED, STALE_REGION = -8, -9, -14, -15, -16
REFUSED, UNREACHABLE, UNAVAILABLE, IO, CLOSED, FORKED = -18, -19, -20, -24, -25, -26


@pytest.fixture(scope="module", autouse=True)
def secret():
    """The drop-in needs one. A test module that imports this has it, and so have its processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FANRAIL_SECRET", secrets.token_hex(32))
        yield


def shared(path):
    return np.memmap(path, np.uint8, "r+" if path.exists() else "w+", shape=SIZE)


class Node(TransferEngine):
    def __init__(self, path=None, host="127.0.0.1", register=True):
        super().__init__()
        assert self.initialize(host, "P2PHANDSHAKE", PROTOCOL, "") == 0
        self.memory = shared(path) if path else np.zeros(SIZE, np.uint8)
        self.base = self.memory.ctypes.data
        self.name = f"127.0.0.1:{self.get_rpc_port()}"
        if register:
            assert self.register_memory(self.base, SIZE) == 0

    def where(self):
        return self.name, self.base

    def __del__(self):
        # The engine must stop before its memory goes.
        self._runner.opened = None


class Mirrored(Node):
    """Its memory appears again and again at the addresses after it, and all of that is registered.

    So a call can move gigabytes, and name no destination twice.
    """

    def __init__(self, path=None, host="127.0.0.1"):
        super().__init__(host=host, register=False)
        self.space = mmap.mmap(-1, COPIES * SIZE, mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        self.base = np.frombuffer(self.space, np.uint8).ctypes.data
        map_at = ctypes.CDLL(None).mmap
        map_at.argtypes, map_at.restype = [ctypes.c_long] * 6, ctypes.c_long
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
        with open(path, "a+b") if path else tempfile.TemporaryFile() as file:
            file.truncate(SIZE)
            self.memory = np.memmap(file, np.uint8, "r+")
            for at in range(self.base, self.base + COPIES * SIZE, SIZE):
                assert map_at(at, SIZE, *how, file.fileno(), 0) == at
        assert self.register_memory(self.base, COPIES * SIZE) == 0
