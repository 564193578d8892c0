//! The [`Copier`] of a running worker, which gives each copy to its CPU or its GPU.

use super::address_book::{AddressBook, Addresses, out_of_reach};
use super::cpu_jobs::{CpuJobs, cpu_ends};
use super::gpu_jobs::{GpuJobs, cancelled};
use super::pid_proof;
use crate::error::Result;
use crate::os::clock::Nanos;
use crate::proto::io::{Copier, CopyId, CopyJob, Step};
use crate::proto::wire::PublicAddress;
use crate::types::{PeerId, RegionId};

pub struct WorkerCopier {
    book: AddressBook,
    cpu: CpuJobs,
    gpu: Option<GpuJobs>,
    ended: Vec<(CopyId, Result<()>)>,
}

impl WorkerCopier {
    pub fn new(gpu: Option<GpuJobs>) -> Self {
        Self { book: AddressBook::default(), cpu: CpuJobs::default(), gpu, ended: Vec::new() }
    }

    pub fn add_region(&mut self, region: RegionId, addresses: Addresses) {
        self.book.regions.insert(region, addresses);
    }

    /// A step that cannot be located goes to the CPU, which fails it.
    fn is_for_cpu(&self, step: &Step) -> bool {
        !matches!(cpu_ends(&self.book, step), Ok(None))
    }

    /// Starts a copy that has no step left for the CPU.
    fn start_on_gpu(&mut self, job: CopyJob) {
        match &mut self.gpu {
            _ if job.steps.is_empty() => self.ended.push((job.id, Ok(()))),
            Some(gpu) => gpu.start(&self.book, job),
            None => self.ended.push((job.id, Err(out_of_reach()))),
        }
    }
}

impl Copier for WorkerCopier {
    fn join(&mut self, peer: PeerId, public_address: &PublicAddress) {
        self.book.pid_proofs.entry(peer).or_insert_with(|| pid_proof::name(public_address));
    }

    fn forget(&mut self, peer: PeerId, share: Option<u64>) {
        if share.is_none() {
            self.book.pid_proofs.remove(&peer);
        }
        if let Some(gpu) = &mut self.gpu {
            gpu.forget(peer, share);
        }
    }

    fn release_region(&mut self, region: RegionId) {
        self.book.regions.remove(&region);
    }

    /// A staged chunk can have steps of both kinds. The CPU's go first.
    fn start(&mut self, job: CopyJob) {
        match job.steps.iter().any(|step| self.is_for_cpu(step)) {
            true => self.cpu.start(job),
            false => self.start_on_gpu(job),
        }
    }

    fn cancel(&mut self, id: CopyId) {
        if self.cpu.cancel(id) {
            self.ended.push((id, Err(cancelled())));
        } else if let Some(gpu) = &mut self.gpu {
            gpu.cancel(id);
        }
    }

    fn poll(&mut self, ended: &mut Vec<(CopyId, Result<()>)>) {
        if let Some(gpu) = &mut self.gpu {
            gpu.poll(&self.book, ended);
        }
        match self.cpu.poll(&self.book) {
            Some((mut job, Ok(()))) => {
                job.steps.retain(|step| !self.is_for_cpu(step));
                self.start_on_gpu(job);
            }
            Some((job, error)) => ended.push((job.id, error)),
            None => {}
        }
        ended.append(&mut self.ended);
    }

    fn has_work(&self) -> bool {
        !self.cpu.is_empty() || !self.ended.is_empty()
    }

    fn expect_gpu_copy(&mut self) {
        self.gpu.iter().for_each(|gpu| gpu.waker().expect_launch());
    }

    fn gpu_wait(&mut self) -> Nanos {
        self.gpu.as_ref().map_or(0, GpuJobs::mean_wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::test_jobs::{FROM, TO, endings, job};
    use crate::error::ErrorKind::*;
    use crate::types::Priority::*;

    const LEN: usize = 16 << 20;

    /// A copier from a region of ones to a region of zeroes, and the latter's bytes.
    fn copier() -> (WorkerCopier, impl Fn() -> Vec<u8>) {
        let (mut copier, mut regions) = (WorkerCopier::new(None), [1, 0].map(|it| vec![it; LEN]));
        for (region, bytes) in [FROM, TO].into_iter().zip(&mut regions) {
            let cpu = Some(bytes.as_mut_ptr() as u64);
            copier.add_region(region, Addresses { cpu, ..Addresses::default() });
        }
        (copier, move || regions[1].clone())
    }

    #[test]
    fn an_urgent_copy_and_a_cancel_wait_for_one_slice() {
        let ((mut copier, destination), mut ended) = (copier(), Vec::new());
        copier.start(job(1, Bulk, 0, LEN - 1));
        copier.poll(&mut ended);
        copier.start(job(2, Urgent, LEN - 1, 1));
        assert_eq!(endings(&mut copier, 1), [(2, None)]);
        copier.cancel(CopyId(1));
        assert_eq!(endings(&mut copier, 1), [(1, Some(Cancelled))]);
        copier.cancel(CopyId(1));
        (0..100).for_each(|_| copier.poll(&mut ended));
        let bytes = destination();
        assert!(ended.is_empty() && bytes[0] == 1 && bytes[LEN - 1] == 1);
        assert!(bytes[1 << 20..LEN - 1] == vec![0; LEN - 1 - (1 << 20)]);
    }

    #[test]
    fn a_short_copy_of_another_peer_overtakes_a_long_one() {
        let (mut copier, destination) = copier();
        copier.start(job(1, Normal, 0, LEN - 4096));
        copier.start(CopyJob { peer: PeerId(2), ..job(2, Normal, LEN - 4096, 4096) });
        assert_eq!(endings(&mut copier, 2), [(2, None), (1, None)]);
        assert!(destination() == vec![1; LEN]);
    }

    #[test]
    fn a_copy_fails_if_an_end_is_closed_or_needs_a_gpu() {
        let (mut copier, _memory) = copier();
        copier.add_region(TO, Addresses { gpu: Some(4096), ..Addresses::default() });
        copier.start(job(1, Normal, 0, 1));
        copier.release_region(TO);
        copier.start(job(2, Normal, 0, 1));
        assert_eq!(endings(&mut copier, 2), [(2, Some(StaleRegion)), (1, Some(Unavailable))]);
        assert_eq!(copier.gpu_wait(), 0);
    }
}
