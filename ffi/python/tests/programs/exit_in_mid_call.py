"""Leaves without closing anything, while daemon threads are inside every kind of call."""

import asyncio
import contextlib
import math
import sys
import threading
import time

import fanrail
from fanrail import _fanrail

address, leaving = sys.argv[1:]
engine = fanrail.Engine()
peer = engine.connect(address)
remote = peer.region("kv")
local = engine.register(bytearray(b"x" * remote.size))
layout = fanrail.Pages(64, range(0, 4096, 2), range(2048))


class Slow:
    """Lets go of the GIL under the native module's frames."""

    def __index__(self):
        time.sleep(0.001)
        return 0


class SlowToFree(bytearray):
    def __del__(self, sleep=time.sleep):
        sleep(0.002)


class SlowTensor:
    """Enough of a tensor for the scans of `fanrail.weights`."""

    def untyped_storage(self):
        time.sleep(0.001)
        return SlowToFree()


async def await_a_write():
    await peer.write(local, remote, layout)


def repeat(call, started):
    started.set()
    with contextlib.suppress(fanrail.ClosedError):
        while True:
            call()


for call in (
    lambda: peer.write(local, remote, layout).wait(),
    lambda: asyncio.run(await_a_write()),
    lambda: peer.ticket().wait(),
    lambda: engine.recv_timeout(math.inf),
    lambda: fanrail.Queue().wait_timeout(0.001),
    lambda: engine.register(SlowToFree(1 << 16)).close(),
    lambda: engine.alloc("host", 1 << 20),
    lambda: fanrail.Indices([Slow()]),
    lambda: _fanrail.scan_numbers(Slow.__index__, [Slow()]),
    lambda: _fanrail.TensorLayouts([SlowTensor()]),
    lambda: fanrail.Engine(nics=1),
):
    started = threading.Event()
    threading.Thread(target=repeat, args=(call, started), daemon=True).start()
    started.wait()

peer.write(local, remote, layout).wait()
time.sleep(0.1)
running = [peer.write(local, remote, layout) for _ in range(20)]
peer.write(engine.register(bytearray(b"y" * remote.size)), remote, layout)
raise SystemExit(7) if leaving == "exit" else KeyError(7)
