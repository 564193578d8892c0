//! Scattered copies within one machine.
//!
//! A [`CopyOp`] describes a copy. `cpu` performs it in host memory, `process_vm` from another
//! process's host memory, and [`kernel`] on a GPU, where `ipc` maps other processes' GPU memory. A
//! [`WorkerCopier`] chooses among them for one worker, and queues its copies in `cpu_jobs` and
//! `gpu_jobs`.

mod address_book;
mod cpu;
mod cpu_jobs;
mod descriptor_socket;
mod gpu_jobs;
mod ipc;
pub mod kernel;
mod pid_proof;
mod process_vm;
#[cfg(test)]
pub mod random_ops;
#[cfg(test)]
mod test_jobs;
#[cfg(test)]
mod tests;
mod worker;

pub use address_book::Addresses;
pub use cpu::{copy_on_cpu, prefetch};
pub use gpu_jobs::{GpuJobs, GpuThreads};
pub use ipc::TestPattern;
pub use pid_proof::PidProof;
pub use process_vm::pull_from;
pub use worker::WorkerCopier;

use crate::layout::Segment;

/// Where one side's pages lie: at `base + layer * layer_stride + index * stride`.
#[derive(Clone, Copy, Debug)]
pub struct Side<'a> {
    pub base: u64,
    pub stride: u64,
    pub layer_stride: u64,
    /// `None` means 0, 1, 2 and so on.
    pub indices: Option<&'a [u32]>,
}

/// A list of pieces to copy. They need no alignment, and sources must not overlap destinations.
#[derive(Clone, Copy, Debug)]
pub enum CopyOp<'a> {
    /// `count` pages in each layer. A side's list, if it has one, is `count` long.
    Pages { from: Side<'a>, to: Side<'a>, page_bytes: u64, count: u32, layers: u32 },
    /// Each segment's offsets count from these two addresses.
    Segments { from: u64, to: u64, list: &'a [Segment] },
}

impl Side<'_> {
    #[inline]
    fn address(&self, layer: u32, page: u32) -> u64 {
        let index = self.indices.map_or(page, |list| list[page as usize]);
        self.base + u64::from(layer) * self.layer_stride + u64::from(index) * self.stride
    }
}

/// Calls `visit` with the source, destination and length of each piece that is not empty.
#[inline]
fn each_piece<E>(
    ops: &[CopyOp<'_>],
    mut visit: impl FnMut(u64, u64, usize) -> Result<(), E>,
) -> Result<(), E> {
    for op in ops {
        match *op {
            CopyOp::Pages { page_bytes: 0, .. } => {}
            CopyOp::Pages { from, to, page_bytes, count, layers } => {
                let len = page_bytes as usize;
                for layer in 0..layers {
                    for page in 0..count {
                        visit(from.address(layer, page), to.address(layer, page), len)?;
                    }
                }
            }
            CopyOp::Segments { from, to, list } => {
                for segment in list.iter().filter(|segment| segment.len > 0) {
                    visit(from + segment.src as u64, to + segment.dst as u64, segment.len)?;
                }
            }
        }
    }
    Ok(())
}
