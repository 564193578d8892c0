//! Where the ends of a worker's copies lie: its regions' addresses, and its local peers' processes.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{CopyOp, Side, pid_proof};
use crate::error::{Error, Result, err};
use crate::layout::{SgList, SgSide};
use crate::memory::CallerMemory;
use crate::proto::wire::SharedMemory;
use crate::types::{PeerId, RegionId};

/// The address of a region or a ring for the CPU, and for this worker's GPU, if each can reach it.
#[derive(Default)]
pub struct Addresses {
    pub cpu: Option<u64>,
    pub gpu: Option<u64>,
    /// Set for GPU memory that the application allocated. It is checked before each copy, because a
    /// kernel that touches unmapped memory ruins the CUDA context.
    pub caller_memory: Option<Arc<CallerMemory>>,
    /// Set for a ring on a GPU that [needs flushing](crate::gpu::needs_flush). A flush comes before
    /// each copy out of the ring, so that the kernel sees what the NICs have written. One also comes
    /// before each copy into it, or a chunk that was given up could still land on the new bytes.
    pub needs_flush: bool,
}

#[derive(Default)]
pub struct AddressBook {
    pub regions: FxHashMap<RegionId, Addresses>,
    /// The name of each peer's [`PidProof`](super::PidProof).
    pub pid_proofs: FxHashMap<PeerId, String>,
}

pub fn out_of_reach() -> Error {
    err!(Unavailable, "this worker cannot reach both ends of the copy")
}

impl AddressBook {
    pub fn region(&self, region: RegionId) -> Result<&Addresses> {
        self.regions.get(&region).ok_or_else(|| err!(StaleRegion, "the region has been closed"))
    }

    /// Checks that the process id in `share` belongs to this peer.
    pub fn verify_pid(&self, peer: PeerId, share: &SharedMemory) -> Result<()> {
        let name = self.pid_proofs.get(&peer).ok_or_else(|| err!(PeerLost, "the peer is gone"))?;
        pid_proof::check(name, share)
    }
}

fn side(base: u64, sg_side: &SgSide) -> Side<'_> {
    Side {
        base: base + sg_side.offset as u64,
        stride: sg_side.stride as u64,
        layer_stride: sg_side.layer_stride as u64,
        indices: Some(sg_side.indices.as_slice()).filter(|list| !list.is_empty()),
    }
}

pub fn to_copy_op(sg_list: &SgList, from: u64, to: u64) -> CopyOp<'_> {
    match *sg_list {
        SgList::Pages { page_bytes, count, layers, ref src, ref dst } => CopyOp::Pages {
            from: side(from, src),
            to: side(to, dst),
            page_bytes: page_bytes as u64,
            count,
            layers,
        },
        SgList::Segments(ref list) => CopyOp::Segments { from, to, list },
    }
}
