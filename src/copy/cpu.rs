//! Copies by the CPU, within this process's host memory.

use std::convert::Infallible;

use super::{CopyOp, each_piece};
use crate::memory::copy_bytes;

/// How many pieces are prefetched ahead of the one being copied. The hardware cannot guess where
/// the next page starts, so without prefetching each small page would wait for memory.
const PREFETCH_PIECES: usize = 8;

/// How much of each piece is prefetched. The hardware's own prefetcher takes over from there.
const PREFETCH_BYTES: usize = 512;

const CACHE_LINE_BYTES: usize = 64;

/// Asks the CPU to bring the line at any address into its cache.
#[inline]
pub fn prefetch(address: u64) {
    // SAFETY: a prefetch is a hint, and faults at no address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
    let _ = address;
}

/// Performs the operations on this thread.
///
/// # Safety
///
/// Every piece is valid host memory.
pub unsafe fn copy_on_cpu(ops: &[CopyOp<'_>]) {
    // SAFETY: the caller's promise.
    let copy = |(from, to, len)| unsafe { copy_bytes(from, to, len) };
    let (mut waiting, mut oldest) = ([(0, 0, 0); PREFETCH_PIECES], 0);
    let Ok(()) = each_piece::<Infallible>(ops, |from, to, len| {
        for offset in (0..len.min(PREFETCH_BYTES) as u64).step_by(CACHE_LINE_BYTES) {
            prefetch(from + offset);
            prefetch(to + offset);
        }
        copy(std::mem::replace(&mut waiting[oldest], (from, to, len)));
        oldest = (oldest + 1) % PREFETCH_PIECES;
        Ok(())
    });
    (0..PREFETCH_PIECES).for_each(|age| copy(waiting[(oldest + age) % PREFETCH_PIECES]));
}
