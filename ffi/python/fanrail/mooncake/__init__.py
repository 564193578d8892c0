"""A stand-in for `mooncake.engine`, with all of its names.

With FANRAIL_MOONCAKE=1 it also answers to that name. Both ends of a transfer must use it, with the
same secret. Methods and their arguments have Mooncake's names. A failure is logged, and returned as
a negative number that tells the cause.
"""

from __future__ import annotations

import ctypes
import operator
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from fanrail import _errors
from fanrail._fanrail import Engine, RawEngine
from fanrail.mooncake import _settings, _topology, _unsupported, _values
from fanrail.mooncake._runner import Runner
from fanrail.mooncake._scatter import ScatterTransferCompletionStatus, ScatterTransferTicket
from fanrail.mooncake._status import NUMBERS, logger, result, status
from fanrail.mooncake._unsupported import (
    CoroRPCInterface,
    InnerTransferEngine,
    ReceivedData,
    ReceivedTensor,
    RpcInterface,
    SharedSegment,
    create_rpc_client,
    create_rpc_server,
)
from fanrail.mooncake._values import TransferNotify, TransferOpcode

if TYPE_CHECKING:
    from fanrail._stubs.arguments import _Column, _Rows

__all__ = [
    "SUPPORT_CUDA",
    "SUPPORT_EFA",
    "SUPPORT_HIP",
    "SUPPORT_INTRA_NVLINK",
    "SUPPORT_MNNVL",
    "SUPPORT_MULTI_PROTOCOL",
    "SUPPORT_MUSA",
    "CoroRPCInterface",
    "InnerTransferEngine",
    "Read",
    "ReceivedData",
    "ReceivedTensor",
    "RpcInterface",
    "ScatterTransferCompletionStatus",
    "ScatterTransferTicket",
    "SharedSegment",
    "TransferEngine",
    "TransferNotify",
    "TransferOpcode",
    "Write",
    "create_rpc_client",
    "create_rpc_server",
]

SUPPORT_CUDA = SUPPORT_EFA = True
#: These flags promise protocols that `initialize` refuses.
SUPPORT_HIP = SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = SUPPORT_MULTI_PROTOCOL = SUPPORT_MUSA = False

Read = TransferOpcode.Read
Write = TransferOpcode.Write


def _check_host_range(address: int, length: int) -> None:
    """Catches what can be told without touching the memory, such as a failed allocation's 0."""
    start, size = operator.index(address), operator.index(length)
    if not (0 < start <= start + size < 1 << 63 or start == size == 0):
        raise _errors.OutOfRangeError(f"there are no {size} bytes at address {start:#x}")


class TransferEngine:
    """Moves bytes between registered addresses here and at peers named `host:port`.

    Any thread may call it. Lists may also be integer arrays. The hints and `max_batch_size` are
    accepted and have no effect.
    """

    TransferOpcode = _values.TransferOpcode

    def __init__(self) -> None:
        self._opening = threading.Lock()
        self._runner = Runner()
        self._core: Engine | None = None
        self._port = 0

    @property
    def _engine(self) -> RawEngine:
        return self._runner.engine

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None
    ) -> int:
        """Starts the engine on all addresses. `rdma` means EFA, or else InfiniBand or RoCE."""

        def start() -> None:
            if self._runner.opened is not None:
                raise _errors.AlreadyExistsError("the engine is already initialized")
            timeout = _settings.timeout()
            engine = _settings.open_engine(
                local_hostname, metadata_server, protocol, device_name or ""
            )
            self._port = int(str(engine.listening_on).rpartition(":")[2])
            self._runner.opened, self._core = RawEngine(engine, timeout), engine
            logger.info("fanrail serves %s on %s", engine.listening_on, engine.info().fabric)

        with self._opening:
            return status("start an engine on", local_hostname, start)

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str | None,
        metadata_type: str,
    ) -> int:
        """As in Mooncake, the type means nothing beside "P2PHANDSHAKE"."""
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    def get_rpc_port(self) -> int:
        """The port in this engine's name, or 0 before it has started."""
        return self._port

    def get_engine(self) -> None:
        """Mooncake's store can share only Mooncake's own engine. Given `None`, it starts one."""

    def get_engine_ptr(self) -> NoReturn:
        """Mooncake's other modules would take any number for the address of a C++ object."""
        _unsupported.refuse("get_engine_ptr")

    def get_local_topology(self, device_name: str | None = None) -> str:
        """JSON with the nearest RDMA devices, and the others, for each NUMA node and GPU in use."""
        workers = self._core.info().workers if self._core else ()
        return _topology.describe(device_name or "", workers)

    def warmup_efa_segment(self, segment_name: str) -> int:
        """Connects now, so that the first transfer need not. On tcp it does nothing."""
        if self._core and self._core.info().provider == "tcp":
            return 0
        return self.send_probe(segment_name)

    def get_first_buffer_address(self, segment_name: str) -> int:
        """The address of the peer's oldest registration, or 0 if there is no such peer or none."""
        name = segment_name
        return result(
            "ask for the first buffer of", name, lambda: self._engine.first_buffer(name), 0
        )

    def get_notifies(self) -> list[TransferNotify]:
        """The notifications that have come since the last call, oldest first."""
        taken: list[tuple[str, str]]
        taken = result("take", "notifications", lambda: self._engine.take_notifications(), [])
        return [TransferNotify(name, msg) for name, msg in taken]

    def send_probe(self, peer_server_name: str) -> int:
        """0 if a peer of this name answers now."""
        return status("reach", peer_server_name, lambda: self._engine.probe(peer_server_name))

    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        """Registers host or GPU memory, which must stay allocated until it is unregistered."""
        arguments = [buffer_addr], [capacity], bool(remote_accessible)
        return status("register", buffer_addr, lambda: self._engine.register(*arguments))

    def batch_register_memory(
        self, buffer_addresses: _Column, capacities: _Column, location: str = "*"
    ) -> int:
        """Registers all of the ranges or none. They may be empty, repeat and overlap."""
        arguments = buffer_addresses, capacities, True
        return status("register", "a batch", lambda: self._engine.register(*arguments))

    def unregister_memory(self, buffer_addr: int) -> int:
        """Ends every registration that starts here, and waits until no NIC can touch them."""
        return status("unregister", buffer_addr, lambda: self._engine.unregister([buffer_addr]))

    def batch_unregister_memory(self, buffer_addresses: _Column) -> int:
        return status("unregister", "a batch", lambda: self._engine.unregister(buffer_addresses))

    def allocate_managed_buffer(self, length: int) -> int:
        """The address of new host memory that is zeroed and registered, or 0."""
        return result("allocate a buffer of size", length, lambda: self._engine.allocate(length), 0)

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        """Frees the whole buffer, once no NIC can touch it."""
        return status("free", buffer_addr, lambda: self._engine.free(buffer_addr))

    def write_bytes_to_buffer(self, dest_address: int, src_ptr: bytes | str, length: int) -> int:
        """Copies into host memory of this process, which the caller vouches for."""
        data = src_ptr.encode() if isinstance(src_ptr, str) else memoryview(src_ptr).tobytes()

        def copy() -> None:
            _check_host_range(dest_address, length)
            if length > len(data):
                raise _errors.OutOfRangeError(f"the source has {len(data)} bytes, not {length}")
            ctypes.memmove(int(dest_address), data, int(length))

        return status("copy to", dest_address, copy)

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        """Copies out of host memory of this process, which the caller vouches for."""
        _check_host_range(source_address, length)
        return bytes((ctypes.c_char * int(length)).from_address(int(source_address)))

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: _values.TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        lists = [buffer], [peer_buffer_address], [length]
        return self._runner.run(target_hostname, _values.is_read(opcode), *lists, notify=notify)

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        opcode: _values.TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """0 once every byte has moved, and the peer has the notification."""
        lists = buffers, peer_buffer_addresses, lengths
        return self._runner.run(target_hostname, _values.is_read(opcode), *lists, notify=notify)

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        opcode: _values.TransferOpcode,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        lists = buffers, peer_buffer_addresses, lengths
        return self._runner.start(target_hostname, _values.is_read(opcode), *lists)

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """A batch's id for `transfer_check_status`, or 0 if nothing was started."""
        return self._runner.start(target_hostname, False, [buffer], [peer_buffer_address], [length])

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._runner.run(target_hostname, False, [buffer], [peer_buffer_address], [length])

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._runner.run(target_hostname, True, [buffer], [peer_buffer_address], [length])

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """0 once every byte is in the peer's memory."""
        return self._runner.run(target_hostname, False, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """0 once every byte is in our `buffers`."""
        return self._runner.run(target_hostname, True, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """A batch's id, or 0 if nothing was started."""
        return self._runner.start(target_hostname, False, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self._runner.start(target_hostname, True, buffers, peer_buffer_addresses, lengths)

    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_sync_read_arrays = batch_transfer_sync_read
    batch_transfer_async_write_arrays = batch_transfer_async_write
    batch_transfer_async_read_arrays = batch_transfer_async_read

    def batch_transfer_sync_write_pages(
        self,
        target_hostname: str,
        src_pages: _Column,
        dst_pages: _Column,
        fields: _Rows,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Moves the pages for each row of (src_base, src_stride, dst_base, dst_stride, length)."""
        return self._runner.run_pages(target_hostname, False, src_pages, dst_pages, fields)

    def batch_transfer_sync_read_pages(
        self,
        target_hostname: str,
        src_pages: _Column,
        dst_pages: _Column,
        fields: _Rows,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """As in Mooncake, `src` is our side for a read too."""
        return self._runner.run_pages(target_hostname, True, src_pages, dst_pages, fields)

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        lists = [buffer], [peer_buffer_address], [length]
        self.batch_transfer_write_on_cuda(target_hostname, *lists, stream_ptr)

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        lists = [buffer], [peer_buffer_address], [length]
        self.batch_transfer_read_on_cuda(target_hostname, *lists, stream_ptr)

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        """Writes once the stream's work has finished, and returns when the write has."""
        lists = buffers, peer_buffer_addresses, lengths
        self._runner.run_after_stream(target_hostname, False, stream_ptr, *lists)

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: _Column,
        peer_buffer_addresses: _Column,
        lengths: _Column,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        lists = buffers, peer_buffer_addresses, lengths
        self._runner.run_after_stream(target_hostname, True, stream_ptr, *lists)

    def submit_scatter_write(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        """Starts a write of some pieces of each range. No piece may leave its range."""
        ours = local_base_addresses, local_capacities, local_offsets
        theirs = remote_base_addresses, remote_capacities, remote_offsets
        return self._runner.run_scatter(endpoint, False, ours, theirs, lengths, wait=False)

    def submit_scatter_read(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ours = local_base_addresses, local_capacities, local_offsets
        theirs = remote_base_addresses, remote_capacities, remote_offsets
        return self._runner.run_scatter(endpoint, True, ours, theirs, lengths, wait=False)

    def scatter_transfer_sync_write_with_ticket(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ours = local_base_addresses, local_capacities, local_offsets
        theirs = remote_base_addresses, remote_capacities, remote_offsets
        return self._runner.run_scatter(endpoint, False, ours, theirs, lengths, wait=True)

    def scatter_transfer_sync_read_with_ticket(
        self,
        endpoint: str,
        local_base_addresses: Sequence[int],
        local_capacities: Sequence[int],
        remote_base_addresses: Sequence[int],
        remote_capacities: Sequence[int],
        local_offsets: Sequence[Sequence[int]],
        remote_offsets: Sequence[Sequence[int]],
        lengths: Sequence[Sequence[int]],
    ) -> ScatterTransferTicket:
        ours = local_base_addresses, local_capacities, local_offsets
        theirs = remote_base_addresses, remote_capacities, remote_offsets
        return self._runner.run_scatter(endpoint, True, ours, theirs, lengths, wait=True)

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Waits until all have ended, and forgets them. Returns 0 or the first failure."""
        return self._runner.finish(batch_ids)

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while the batch runs. Then it is forgotten: 1, or -2 if it timed out, or else -1.

        Callers poll until they see one of exactly these numbers.
        """
        if self._runner.is_running(batch_id):
            return 0
        outcome = self.get_batch_transfer_status([batch_id])
        return {0: 1, NUMBERS["TimedOutError"]: -2}.get(outcome, -1)
