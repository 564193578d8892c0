//! Makes a NIC's writes to GPU memory visible to kernels.

use super::driver::{attribute, check, enter};
use super::stall::StallTimer;
use super::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as GENERATION,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING as ORDERING,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES as IS_COHERENT,
};
use super::sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES;
use super::sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
use super::sys::{self, CUGPUDirectRDMAWritesOrdering, CUdevice_attribute};
use crate::error::Result;
use crate::types::Device;

const HOPPER: i32 = 9;

/// Whether a kernel might miss writes that a NIC has completed, unless [`flush`] comes between.
pub fn needs_flush(device: Device) -> Result<bool> {
    let Device::Cuda(ordinal) = device else { return Ok(false) };
    may_miss_writes(|which| attribute(ordinal, which))
}

/// CUDA's ordering attribute is not enough. NCCL's `ncclTopoNeedFlush` also flushes every GPU before
/// Hopper, and a GPU whose link to the CPU is NVLink-C2C, as on GB200. There a NIC's bytes come by
/// PCIe, and the news of them can overtake them by C2C. That link is what makes a GPU coherent with
/// the host's page tables. NCCL spares a GPU that shares no PCIe switch with the NIC. We do not,
/// since one region serves several NICs.
fn may_miss_writes(attribute: impl Fn(CUdevice_attribute) -> Result<i32>) -> Result<bool> {
    let enough = CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as i32;
    Ok(attribute(ORDERING)? < enough
        || attribute(GENERATION)? < HOPPER
        || attribute(IS_COHERENT)? != 0)
}

/// Waits until the writes that have reached the GPU are visible. It waits for no stream. It asks
/// for the widest scope, because the driver does nothing for a scope that the GPU claims to order
/// by itself.
pub fn flush(device: Device) -> Result<()> {
    let Some(_entered) = enter(device)? else { return Ok(()) };
    // Like a launch, the flush can be blocked behind a call that waits for a held stream.
    let stall_timer = StallTimer::new();
    stall_timer.begin();
    // SAFETY: a context is current.
    check("flushing GPUDirect writes", unsafe {
        sys::cuFlushGPUDirectRDMAWrites(
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES,
        )
    })?;
    tracing::trace!("flushed the writes to {device}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::process::print_line;

    #[test]
    fn only_a_gpu_from_hopper_on_that_orders_its_writes_and_has_no_c2c_link_is_spared() {
        for (gpu, generation, ordering, is_coherent, is_flushed) in [
            ("A100", 8, 0, 0, true),
            ("an Ampere that claims to order writes", 8, 100, 0, true),
            ("a Hopper that does not claim to", 9, 0, 0, true),
            ("H100", 9, 100, 0, false),
            ("B200", 10, 100, 0, false),
            ("GH200", 9, 100, 1, true),
            ("GB200", 10, 100, 1, true),
            ("a GB200 that claims to order writes for all devices", 10, 200, 1, true),
        ] {
            let decision = may_miss_writes(|which| match which {
                GENERATION => Ok(generation),
                ORDERING => Ok(ordering),
                IS_COHERENT => Ok(is_coherent),
                other => panic!("asked for {other:?}"),
            });
            assert_eq!(decision.unwrap(), is_flushed, "{gpu}");
        }
        assert!(!needs_flush(Device::Host).unwrap());
    }

    #[test]
    fn a_hopper_beside_an_x86_cpu_is_not_flushed() {
        let is_x86 = cfg!(target_arch = "x86_64");
        if !is_x86 || crate::gpu::count() == 0 || attribute(0, GENERATION).unwrap() != HOPPER {
            return print_line("skipped: it needs a Hopper GPU and an x86 CPU");
        }
        assert!(!needs_flush(Device::Cuda(0)).unwrap());
    }
}
