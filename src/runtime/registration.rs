//! Sets up each path to a region: the NICs, its workers' rings, and sharing with this machine.

use std::sync::Arc;

use super::Runtime;
use super::worker_pool::Worker;
use super::worker_thread::{NewRegion, WorkerRequest};
use crate::copy::{Addresses, TestPattern};
use crate::error::{Result, err};
use crate::gpu::Pinned;
use crate::memory::{Allocation, Span, copy_bytes};
use crate::net::Registration;
use crate::os::outcome::{self, Outcome};
use crate::proto::events::{NewRing, ToControl, ToWorker};
use crate::proto::io::HeaderMemory;
use crate::proto::wire::{RING_SLOTS, RegionDescriptor, RegionPaths, header_bytes};
use crate::types::{Access, Device, ExportId, RegionId, RingKind};

/// The default sizes, by [`RingKind`]. A GPU's ring keeps 400 Gbps going beside a model's kernels
/// of 1.6 ms.
const RING_BYTES: [usize; 2] = [16 << 20, 256 << 20];

/// Tells a worker of a region. The region can be used once the outcome is there.
pub fn adopt(
    worker: &Worker,
    region: RegionId,
    addresses: Addresses,
    owned: Option<Box<dyn Send>>,
) -> Outcome<()> {
    let (done, adopted) = outcome::promise();
    worker.mailbox.send(WorkerRequest::Adopt(NewRegion { region, addresses, owned, done }));
    adopted
}

pub fn addresses(span: &Span) -> Addresses {
    let is_host = span.device == Device::Host;
    let (cpu, gpu) = (is_host.then_some(span.address), (!is_host).then_some(span.address));
    Addresses { cpu, gpu, ..Addresses::default() }
}

/// Registers memory with each worker's NICs. The result is empty for memory that will be staged.
///
/// # Safety
///
/// The memory stays valid until the registrations are dropped.
pub unsafe fn register(
    runtime: &Runtime,
    region: RegionId,
    span: Span,
    workers: &[&Worker],
) -> Result<Vec<Registration>> {
    let each = workers.iter().map(|worker| {
        // SAFETY: the caller's promise.
        unsafe { worker.registrar()?.register(region, span, runtime.settings.gpu_registration) }
    });
    let may_stage = span.device != Device::Host && runtime.settings.may_stage();
    let flushable = |all| runtime.gpu_flush.add(span.device, runtime.settings.flush).map(|()| all);
    match each.collect::<Result<_>>().and_then(flushable) {
        Err(why)
            if may_stage && slot_bytes(runtime, span.device, workers, RingKind::Host).is_some() =>
        {
            tracing::info!("GPU memory will be staged through the host: {why}");
            Ok(Vec::new())
        }
        Err(why) if span.device != Device::Host && !may_stage => Err(crate::Error::new(
            why.kind(),
            format!("{why}. FANRAIL_STAGED=1 allows a slower path through host memory"),
        )),
        result => result,
    }
}

pub fn open(
    runtime: &Runtime,
    id: RegionId,
    span: &Span,
    workers: &[&Worker],
    direct: bool,
) -> RegionPaths {
    let is_gpu = span.device != Device::Host;
    let ring = |is_needed: bool, kind| {
        is_needed.then(|| slot_bytes(runtime, span.device, workers, kind))?
    };
    let slot_bytes = [
        ring(!is_gpu || runtime.settings.may_stage(), RingKind::Host),
        ring(is_gpu && direct, RingKind::Gpu),
    ];
    let pid_proof = runtime
        .pid_proof
        .as_ref()
        .filter(|_| workers.iter().all(|worker| worker.can_copy(span.device)));
    let share = pid_proof.map(|pid_proof| {
        let mut share = pid_proof.share(id.0, span.address, span.len);
        if is_gpu {
            let sample = workers[0]
                .lazy
                .sample
                .get_or_init(|| TestPattern::new(span.device, runtime.serial ^ runtime.next_id()));
            share.gpu = sample.as_ref().and_then(|sample| sample.share(span.address, span.len));
        }
        Arc::new(share)
    });
    RegionPaths { direct, slot_bytes, share }
}

/// Makes this ring on each worker that lacks it, and returns the smallest slot size. Returns `None`
/// if a worker cannot have the ring, which only rules that path out.
fn slot_bytes(
    runtime: &Runtime,
    device: Device,
    workers: &[&Worker],
    kind: RingKind,
) -> Option<u32> {
    let bytes = runtime.settings.ring.unwrap_or(RING_BYTES[kind as usize]);
    let each = workers.iter().map(|worker| {
        let make = || {
            let made = make_ring(runtime, worker, kind, bytes / RING_SLOTS / 1024 * 1024);
            made.inspect_err(|why| {
                tracing::warn!("worker {} cannot pack or stage: {why}", worker.id)
            })
            .ok()
        };
        (bytes > 0 && worker.can_copy(device))
            .then(|| *worker.lazy.rings[kind as usize].get_or_init(make))?
    });
    // `None` sorts first, so one missing ring gives `None`.
    each.min()?
}

fn make_ring(runtime: &Runtime, worker: &Worker, kind: RingKind, slot_bytes: usize) -> Result<u32> {
    let gpu = worker.info.gpu.map(Device::Cuda);
    let device = if kind == RingKind::Host { Some(Device::Host) } else { gpu };
    let device = device.ok_or_else(|| err!(Unavailable, "it has no GPU"))?;
    let stages = |gpu: &Device| {
        kind == RingKind::Host && runtime.settings.may_stage() && worker.can_copy(*gpu)
    };
    let (payloads, _) = add_part(runtime, worker, device, slot_bytes, gpu.filter(stages))?;
    let (headers, span) = add_part(runtime, worker, Device::Host, header_bytes(slot_bytes), None)?;
    let header_memory = Box::new(Headers(span));
    let ring = NewRing { slots: RING_SLOTS, slot_bytes, payloads, headers, header_memory };
    runtime.workers.send(worker.id, ToWorker::Ring(kind, ring));
    Ok(slot_bytes as u32)
}

/// Makes a region that has `bytes` for each slot, and that the worker keeps until it stops. A GPU
/// that is named in `pinned_for` can reach it in host memory.
fn add_part(
    runtime: &Runtime,
    worker: &Worker,
    device: Device,
    bytes: usize,
    pinned_for: Option<Device>,
) -> Result<((RegionId, ExportId), Span)> {
    let memory = Allocation::new(device, RING_SLOTS * bytes, worker.info.numa)?;
    let (span, region) = (*memory.span(), RegionId(runtime.next_id()));
    let pinned = pinned_for.map(|gpu| Pinned::new(gpu, span.address, span.len)).transpose()?;
    // A GPU's ring is made after a region of that GPU has been registered, so this is known by now.
    let mut addresses =
        Addresses { needs_flush: runtime.gpu_flush.has(device), ..addresses(&span) };
    addresses.gpu = addresses.gpu.or(pinned.as_ref().map(Pinned::device_address));
    // SAFETY: the worker keeps the memory, and drops it after the registration.
    let registration =
        unsafe { worker.registrar()?.register(region, span, runtime.settings.gpu_registration) }?;
    let (id, base) = (ExportId(runtime.next_id()), registration.base);
    adopt(worker, region, addresses, Some(Box::new((registration, pinned, memory)))).wait()?;
    let export = RegionDescriptor {
        id,
        name: String::new(),
        address: span.address,
        len: span.len,
        base,
        device,
        access: Access::ReadWrite,
        needs_ticket: false,
        workers: 1 << worker.id,
        paths: RegionPaths::default(),
    };
    runtime.command(ToControl::AddRing(region, export));
    Ok(((region, id), span))
}

/// Host memory that a worker keeps for longer than its data plane, which alone uses this.
struct Headers(Span);

impl Headers {
    fn address(&self, offset: usize, len: usize) -> u64 {
        assert!(offset + len <= self.0.len);
        self.0.address + offset as u64
    }
}

impl HeaderMemory for Headers {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the memory, which is still there.
        unsafe { copy_bytes(bytes.as_ptr() as u64, self.address(offset, bytes.len()), bytes.len()) }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as above.
        unsafe {
            copy_bytes(self.address(offset, bytes.len()), bytes.as_mut_ptr() as u64, bytes.len())
        }
    }
}
