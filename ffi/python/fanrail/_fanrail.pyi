"""The native module. `tools/api/stub_docs.py` copies the docstrings here from its source."""

import os
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import Any, TypedDict, final, overload

from typing_extensions import Self, Unpack

from fanrail._metrics import (
    InFlight,
    NicMetrics,
    Outage,
    PathMetrics,
    PeerMetrics,
    TicketMetrics,
    WorkerMetrics,
)
from fanrail._stubs.arguments import (
    _Array,
    _Column,
    _Int,
    _Rows,
    _Stream,
)
from fanrail._stubs.files import File, Tensor
from fanrail._stubs.memory import Counter, Indices, Layout, Pages, PageSet, Region, RemoteRegion
from fanrail._stubs.peers import Group, Peer
from fanrail._stubs.transfers import (
    Barrier,
    Pending,
    Queue,
    Responder,
    Ticket,
    Transfer,
    TransferBuilder,
)
from fanrail._types import (
    Diagnosis,
    EngineInfo,
    GpuRegistration,
    Message,
)

__all__ = [
    "LIMITS",
    "Address",
    "Barrier",
    "Batch",
    "Counter",
    "Engine",
    "File",
    "Group",
    "Indices",
    "Layout",
    "Metrics",
    "PageSet",
    "Pages",
    "Peer",
    "Pending",
    "Queue",
    "RawEngine",
    "Region",
    "RemoteRegion",
    "Responder",
    "Tensor",
    "TensorLayouts",
    "Ticket",
    "Transfer",
    "TransferBuilder",
    "__version__",
    "doctor",
    "finish_writes",
    "gpu_count",
    "next_log_line",
    "parse_size",
    "run_program",
    "scan_numbers",
]

__version__: str
LIMITS: dict[str, int]

class _Settings(TypedDict, total=False):
    provider: str | None
    fabric: str | None
    libfabric: str | os.PathLike[str] | None
    allow_emulation: bool | None
    gid_index: int | str | None
    traffic_class: int | str | None
    service_level: int | str | None
    partition: str | None
    gpus: Sequence[int] | str | None
    workers: int | None
    nics: int | Sequence[str] | None
    pin: bool | None
    gpu_registration: GpuRegistration | None
    flush: bool | None
    staged: bool | None
    local: bool | None
    ring: int | str | None
    sms: int | str | None
    nic_gbps: float | None
    nic_mops: float | None
    listen: str | int | None
    open_listener: bool | None
    bind: str | IPv4Address | IPv6Address | None
    tcp_ports: str | None
    metrics: str | None
    name: str | None
    tag: str | None
    secret: str | bytes | None
    secret_file: str | os.PathLike[str] | None
    require_secret: bool | None
    window: int | str | None
    deadline: float | str | None
    grace: float | str | None
    nic_timeout: float | str | None
    peer_timeout: float | str | None
    forget_after: float | str | None
    connect_timeout: float | str | None
    redial: float | str | bool | None

@final
class Engine:
    """A set of NICs with the threads that drive them. A process may have several.

    Each keyword overrides the `FANRAIL_*` variable of the same name, unless it is `None`. The
    engine runs until it is closed, or until it and all its regions, peers and tickets have been
    dropped.

    Raises:
    - `InvalidArgumentError`: a setting or a `FANRAIL_*` variable is bad, or the engine needs a
      secret and has none.
    - `UnavailableError`: the machine lacks libfabric, the provider, a usable NIC or a GPU that
      was named.
    - `LimitExceededError`: the settings ask for too many workers.
    - `IoError`: a port cannot be bound, or a thread or a descriptor cannot be made.
    - `FabricError`, `CudaError`, `MemoryError`: opening a NIC or a GPU failed.
    - `ForkedError`: the process was forked while its parent was stuck in libfabric.
    """

    def __new__(cls, **settings: Unpack[_Settings]) -> Self: ...
    @property
    def address(self) -> Address:
        """The address that peers pass to `connect`. Without a secret it holds the key that
        admits a peer, so pass it, or its text, only by a channel that strangers cannot read.
        """
    @property
    def listening_on(self) -> str | None:
        """The `host:port` that hands out the address, if the engine listens."""
    @property
    def metrics_on(self) -> str | None:
        """The HTTP `host:port` that serves the metrics, if the engine has one."""
    def metrics(self) -> Metrics:
        """Takes a snapshot of the totals of each NIC, peer and path. It asks the engine's
        threads, and waits for them at most a second.

        Raises:
        - `ClosedError`: the engine has shut down.
        """
    def in_flight(self) -> InFlight:
        """Lists the transfers and tickets that have not ended, and what each is waiting for.

        Raises:
        - `ClosedError`: the engine has shut down.
        """
    def info(self) -> EngineInfo:
        """Describes the fabric, and each worker's core and NICs."""
    def alloc(
        self, device: str, size: _Int, *, workers: _Column | None = None, read_only: bool = False
    ) -> Region:
        """Allocates and registers zeroed memory on "host" or on a GPU such as "cuda:0".

        Raises:
        - `InvalidArgumentError`: the size is 0 or absurd, a worker does not exist, or the GPU is
          not in the `gpus` setting.
        - `MemoryError`: the memory cannot be allocated or registered.
        - `UnavailableError`: there is no such GPU, or no path can use its memory.
        - `LimitExceededError`: the engine has too many regions or workers.
        - `CudaError`, `FabricError`, `IoError`: a driver failed, or the GPU's worker cannot
          start.
        - `ClosedError`: the engine has shut down.
        """
    @overload
    def register(
        self,
        memory: _Array,
        size: None = None,
        *,
        workers: _Column | None = None,
        read_only: bool = False,
        owner: None = None,
    ) -> Region:
        """Registers an array's host or GPU memory, and keeps the array alive until the region
        closes.

        With `size`, `memory` is a raw address. That memory must stay allocated until the
        region's `close` has returned; the region keeps `owner` alive for that long.

        Raises:
        - `InvalidArgumentError`: the array is empty or has gaps, or its memory does not hold its
          values.
        - `InvalidArgumentError`: the address or the size is 0, the memory is CUDA managed
          memory, a worker does not exist, or the GPU is not in the `gpus` setting.
        - `OutOfRangeError`: part of the range is not mapped.
        - `MemoryError`: the NICs cannot register the memory.
        - `UnavailableError`: no path can use this GPU's memory.
        - `LimitExceededError`: the engine has too many regions or workers.
        - `CudaError`, `FabricError`, `IoError`: a driver failed, or the GPU's worker cannot
          start.
        - `ClosedError`: the engine has shut down.
        """
    @overload
    def register(
        self,
        memory: _Int,
        size: _Int,
        *,
        workers: _Column | None = None,
        read_only: bool = False,
        owner: object = None,
    ) -> Region: ...
    def start_alloc(
        self,
        device: str,
        size: _Int,
        *,
        workers: _Column | None = None,
        read_only: bool = False,
        deadline: float | None = None,
    ) -> Pending[Region]:
        """Like `alloc`, without waiting. By default there is no deadline.

        Raises:
        - `TimedOutError`: the deadline passed. The memory is freed once the system's calls
          return.
        """
    def start_register(
        self,
        memory: _Array | _Int,
        size: _Int | None = None,
        *,
        workers: _Column | None = None,
        read_only: bool = False,
        owner: object = None,
        deadline: float | None = None,
    ) -> Pending[Region]:
        """Like `register`, without waiting. By default there is no deadline.

        Raises:
        - `TimedOutError`: the deadline passed. The registration is undone once the system's
          calls return.
        """
    def connect(self, target: Address | str) -> Peer:
        """Connects to "host:port", or to an `Address` or its text. Connecting again gives the
        same peer.

        If a peer that was dialled by "host:port" falls silent or leaves, that name is dialled
        again for as long as the `redial` setting says. A restarted engine then joins as a new
        peer.

        Raises:
        - `InvalidAddressError`: the target is neither `host:port` nor an intact address.
        - `UnreachableError`: nothing answers within the `connect_timeout` setting, or no write
          reaches the peer.
        - `RefusedError`: the two engines differ in secret, tag, fabric or wire version, or the
          peer is full.
        - `PeerLostError`, `PeerRestartedError`: the engine at that address has left or has been
          replaced.
        - `LimitExceededError`, `QueueFullError`: this engine has too many peers, or too many
          unread messages.
        - `DrainingError`: one of the two engines is draining.
        - `ClosedError`: the engine has shut down.
        """
    def start_connect(
        self, target: Address | str, *, deadline: float | None = None
    ) -> Pending[Peer]:
        """Like `connect`, without waiting. The default deadline is the `connect_timeout`
        setting.
        """
    def peers(self) -> list[Peer]:
        """The peers that are not gone, whichever side connected, oldest first."""
    def recv_timeout(self, timeout: float) -> Message | None:
        """Takes the next message from any peer, or returns `None` after `timeout` seconds.

        Raises:
        - `ClosedError`: the engine has shut down.
        """
    def watch_peers(self, queue: Queue) -> None:
        """Puts a `PeerEvent` on the queue for each present peer, and then for every change of a
        peer's state, and when a peer starts to drain.

        Raises:
        - `ClosedError`: the engine has shut down.
        """
    def watch_requests(self, topic: str, queue: Queue) -> None:
        """Sends the requests that peers make with `Peer.request_on` on this topic to this queue,
        until the queue is dropped or another watches the topic. So a library can answer its own
        requests on an engine whose other messages are the application's.

        Raises:
        - `InvalidArgumentError`: the topic is empty.
        - `LimitExceededError`: the topic is longer than a name may be.
        - `ClosedError`: the engine has shut down.
        """
    def watch_messages(self, queue: Queue) -> None:
        """Sends all messages to this queue instead of to `recv_timeout`, for as long as it
        lasts.

        Raises:
        - `ClosedError`: the engine has shut down.
        """
    def close(self) -> None:
        """Tells the peers that the engine is leaving, ends every transfer and ticket, and stops
        the threads. When it returns, no NIC touches any region.
        """
    def drain(self, *, deadline: float | None = None) -> Pending[None]:
        """Stops taking new work, without waiting. The call ends when the old work has, and
        closing the engine then fails nothing. By default there is no deadline.

        The listener closes, and no new peer is admitted. Each peer's new requests, tickets and
        transfers without a ticket raise `DrainingError` there. Keep answering requests until the
        call ends. Plain messages are neither refused nor waited for.

        Raises:
        - `TimedOutError`: the deadline passed. The message names work that is left.
        - `ClosedError`: the engine has shut down.
        """
    def start_close(self, *, deadline: float | None = None) -> Pending[None]:
        """Like `close`, without waiting. By default there is no deadline.

        Raises:
        - `TimedOutError`: the deadline passed. Closing goes on, and the memory is not safe yet.
        - `IoError`: no thread can be started.
        """
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_exception: object) -> None: ...

@final
class Metrics:
    """An engine's totals since it started, and its queues at one moment. No total ever falls."""

    @property
    def name(self) -> str:
        """What peers call the engine."""
    @property
    def fabric(self) -> str:
        """As in `EngineInfo`."""
    @property
    def uptime(self) -> float:
        """Seconds since the engine started."""
    @property
    def workers(self) -> tuple[WorkerMetrics, ...]:
        """The workers that have started, by index."""
    @property
    def nics(self) -> tuple[NicMetrics, ...]:
        """The NICs that the workers use, each once."""
    @property
    def peers(self) -> tuple[PeerMetrics, ...]:
        """Recent peers, of which at most `limits.METERED_PEERS` have a name."""
    @property
    def paths(self) -> tuple[PathMetrics, ...]:
        """Every path. Their sum is all of the engine's transfers."""
    @property
    def tickets(self) -> TicketMetrics:
        """All the tickets that the engine has made."""
    @property
    def outages(self) -> tuple[Outage, ...]:
        """The pairs of NICs that are down or slow now. Those where our NIC is at fault come
        first.
        """
    @property
    def incidents(self) -> dict[str, int]:
        """How often each kind of incident has happened, such as "PeerLost". Each is also logged."""
    @property
    def is_draining(self) -> bool:
        """Whether `Engine.drain` has been called."""
    def prometheus(self) -> str:
        """The snapshot in Prometheus' text format, version 0.0.4."""

@final
class Address:
    """Names one run of an engine. `str(address)` is safe in URLs, JSON and shells, and
    `Address(text)` parses it again. An address can be pickled.

    If the engine has no secret, `str(engine.address)` holds a key that admits whoever has it.
    Treat that text as a password. `repr` leaves the key out.

    Raises:
    - `InvalidAddressError`: the text is not an intact address.
    """

    def __new__(cls, text: str) -> Self: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class RawEngine:
    """An engine that is driven by raw addresses. Dropping it closes the engine."""

    def __new__(cls, engine: Engine, timeout: float | None) -> Self: ...
    def register(self, addresses: _Column, lengths: _Column, publish: bool) -> None:
        """The memory must stay allocated until it has been unregistered."""
    def unregister(self, addresses: _Column) -> None: ...
    def allocate(self, size: _Int) -> int:
        """The address of new host memory, which is registered until `free` is called."""
    def free(self, address: _Int) -> None: ...
    def first_buffer(self, name: str) -> int:
        """The address of the oldest registration of whatever has this name now, or 0 if it has
        none.
        """
    def notify(self, batch: Batch, notification: tuple[str, str]) -> None:
        """Notifies the process that the batch went to, and never a successor with the same name."""
    def take_notifications(self) -> list[tuple[str, str]]: ...
    def probe(self, name: str) -> None:
        """Connects to whatever has this name now."""
    def submit(
        self,
        name: str,
        is_read: bool,
        local: _Column,
        remote: _Column,
        lengths: _Column,
        after_stream: _Stream | None = None,
    ) -> Batch:
        """With `after_stream`, nothing moves until the work that is on that stream has finished."""
    def submit_pages(
        self, name: str, is_read: bool, local: _Column, remote: _Column, fields: _Rows
    ) -> Batch:
        """Each row of `fields` is a local base and stride, a remote base and stride, and a
        length.
        """

@final
class Batch:
    """The transfers of one call. Dropping it stops them, so Ctrl-C cannot leave a call running."""

    @property
    def has_ended(self) -> bool: ...
    def wait(self) -> None:
        """However this returns, Ctrl-C included, all of its transfers have ended."""
    def wait_timeout(self, timeout: float) -> None:
        """Waits at most this long for it to end, and leaves it running otherwise."""
    def stop(self) -> None:
        """Cancels it, and waits until it has ended."""

def doctor(
    *,
    peer: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    **settings: Unpack[_Settings],
) -> Diagnosis:
    """Checks this machine for an `Engine` with the same keywords, in child processes and in
    under 20 s.

    With `peer`, it also moves bytes to and from a `fanrail doctor --listen` at that `host:port`.
    With `folder`, it finds out whether GPUDirect Storage works there.
    """

def gpu_count() -> int:
    """The GPUs that this process can see: 0 without a CUDA driver. It starts the driver, but
    makes no context.
    """

def parse_size(text: str) -> int:
    """Reads a size as people type it: `8192`, `8k`, `64 KiB`. Every unit is a power of 1024.

    Raises:
    - `InvalidArgumentError`: the text is not a size.
    """

def run_program(executable: str, launcher_arguments: list[str], arguments: list[str]) -> int:
    """Runs the program, and returns its exit status. `executable` with `launcher_arguments` must
    start it again. A process can call this only once.
    """

@final
class TensorLayouts:
    """The storage, address, type, shape and strides of some PyTorch tensors."""

    def __new__(cls, tensors: list[Any]) -> Self: ...
    def surely_match(self, tensors: list[Any]) -> bool:
        """Whether these tensors have the same. It is also false where DLPack's C interface cannot
        tell, as with an old PyTorch or a type that DLPack lacks.
        """

def scan_numbers(function: Callable[[Any], int], items: list[Any]) -> bytes:
    """The number that the function gives for each item, in 8 bytes each."""

def finish_writes() -> None:
    """Waits for the process's writes. Exit calls it while the arrays that they read are still
    alive.
    """

def next_log_line(block: bool) -> tuple[int, str] | None:
    """Does tasks until there is a log line, and returns its level and text. Unless told to
    block, it returns `None` when there is nothing to do.
    """
