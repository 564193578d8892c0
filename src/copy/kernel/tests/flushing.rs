//! Tests of the flush before a ring's copies. The tests play the flush, and decide when it ends.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::sleep;

use super::jobs::Rig;
use super::*;
use crate::copy::Addresses;
use crate::copy::kernel::DEFAULT_BLOCKS;
use crate::copy::test_jobs::{endings, job};
use crate::error::ErrorKind::*;
use crate::error::{Result, err};
use crate::proto::io::{Copier, CopyId, CopyJob, Source};
use crate::types::Priority::{self, *};
use crate::types::RegionId;

const RING: RegionId = RegionId(3);
const RING_BYTES: usize = 4096;

/// The fields are in this order so that a flush that is under way ends before the rig is dropped.
struct Flushed {
    end: Sender<Result<()>>,
    begun: Receiver<()>,
    rig: Rig,
    /// In host memory, so that a test can change it without the driver.
    ring: Buffer,
}

impl Flushed {
    fn new(len: usize, blocks: u32) -> Self {
        let ((begin, begun), (end, ended)) = (channel(), channel());
        let flush = Box::new(move || {
            let _ = begin.send(());
            ended.recv().unwrap_or(Ok(()))
        });
        let (mut rig, ring) = (
            Rig::with_flush(Device::Host, len, blocks, flush),
            Buffer::new(Device::Host, RING_BYTES),
        );
        let gpu = Some(ring.address());
        rig.copier.add_region(RING, Addresses { gpu, needs_flush: true, ..Addresses::default() });
        rig.from.write(&vec![1; len]);
        Self { end, begun, rig, ring }
    }

    /// Starts a copy of the ring's byte with this number.
    fn scatter(&mut self, id: u64, priority: Priority) {
        let mut job: CopyJob = job(id, priority, id as usize, 1);
        job.steps[0].from = Source::Region(RING, 0);
        self.rig.copier.start(job);
    }

    #[track_caller]
    fn await_flush(&self) {
        self.begun.recv_timeout(Duration::from_secs(10)).unwrap();
    }

    /// Ends a flush, which makes this value appear all over the ring.
    fn end_flush(&self, value: u8) {
        self.ring.write(&[value; RING_BYTES]);
        self.end.send(Ok(())).unwrap();
    }
}

#[test]
fn a_running_kernel_starts_no_copy_before_its_flush() {
    const LEN: usize = 256 << 20;
    let Some(_gpu) = take_gpu() else { return };
    let mut it = Flushed::new(LEN, 1);
    // Misaligned, over PCIe and on one SM, it is slow.
    it.rig.copier.start(job(100, Bulk, 3, LEN - 3));
    eventually(|| it.rig.to.read(4)[3] == 1);
    it.scatter(0, Urgent);
    // This one needs no flush, but publishing it would publish the one before.
    it.rig.copier.start(job(1, Urgent, 1, 1));
    it.await_flush();
    assert_eq!(endings(&mut it.rig.copier, 1), [(100, None)]);
    it.end_flush(7);
    assert_eq!(endings(&mut it.rig.copier, 2), [(0, None), (1, None)]);
    assert_eq!(it.rig.to.read(4), [7, 1, 0, 1]);
}

#[test]
fn one_flush_serves_the_copies_that_came_before_it_began() {
    let Some(_gpu) = take_gpu() else { return };
    let mut it = Flushed::new(RING_BYTES, DEFAULT_BLOCKS);
    it.scatter(0, Normal);
    it.await_flush();
    (1..30).for_each(|id| it.scatter(id, Priority::BY_CLASS[id as usize % 3]));
    it.rig.copier.start(job(30, Normal, 30, 1));
    it.end_flush(7);
    // The second flush stays open, and the first copy does not wait for it.
    it.await_flush();
    assert_eq!(endings(&mut it.rig.copier, 1), [(0, None)]);
    sleep(SETTLE_TIME);
    it.end_flush(8);
    assert!(endings(&mut it.rig.copier, 30).iter().all(|it| it.1.is_none()));
    assert_eq!(it.rig.to.read(31), [vec![7], vec![8; 29], vec![1]].concat());
    it.rig.drain();
    assert!(it.begun.try_recv().is_err(), "there was a third flush");
}

#[test]
fn a_copy_that_is_cancelled_during_its_flush_ends_at_once_and_never_writes() {
    let Some(_gpu) = take_gpu() else { return };
    let mut it = Flushed::new(RING_BYTES, DEFAULT_BLOCKS);
    it.scatter(0, Normal);
    it.await_flush();
    it.rig.copier.cancel(CopyId(0));
    assert_eq!(endings(&mut it.rig.copier, 1), [(0, Some(Cancelled))]);
    it.end_flush(7);
    it.rig.drain();
    assert_eq!(it.rig.to.read(1), [0]);
}

#[test]
fn a_failed_flush_fails_the_copy_which_never_writes() {
    let Some(_gpu) = take_gpu() else { return };
    let mut it = Flushed::new(RING_BYTES, DEFAULT_BLOCKS);
    it.ring.write(&[7; RING_BYTES]);
    it.end.send(Err(err!(Cuda, "the flush failed"))).unwrap();
    for id in 0..2 {
        it.scatter(id, Normal);
        assert_eq!(endings(&mut it.rig.copier, 1), [(id, Some(Cuda))]);
    }
    sleep(SETTLE_TIME);
    assert_eq!(it.rig.to.read(2), [0, 0]);
}
