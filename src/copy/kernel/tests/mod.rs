//! Tests that need a GPU. Without one, each says that it was skipped.

mod contention;
mod copies;
mod flushing;
mod jobs;
mod ordering;
mod sharing;
mod speed;

use std::ffi::c_void;
use std::process::Command;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::Kernels;
use super::launch_queue::LAUNCHES_MAX;
use crate::copy::CopyOp;
use crate::gpu::driver::ContextGuard;
use crate::gpu::hold::Release;
use crate::gpu::stream::{Stream, StreamPriority};
use crate::gpu::sys::{self, CUresult};
use crate::gpu::*;
use crate::layout::Segment;
use crate::memory::Allocation;
use crate::os::sync::lock;
use crate::types::Device;

const GPU: Device = Device::Cuda(0);

/// Time enough for work that is free to run.
const SETTLE_TIME: Duration = Duration::from_millis(50);

/// Tests take turns, since one that frees memory would wait for a stream that another holds.
fn take_gpu() -> Option<(ContextGuard, MutexGuard<'static, ()>)> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = lock(&TURN);
    match enter(GPU) {
        Ok(entered) => Some((entered?, turn)),
        Err(why) => {
            crate::os::process::print_line(&format!("skipped: {why}"));
            None
        }
    }
}

#[track_caller]
fn ok(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

fn within(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < limit {
        if is_done() {
            return true;
        }
    }
    is_done()
}

#[track_caller]
fn eventually(is_done: impl FnMut() -> bool) {
    assert!(within(Duration::from_secs(10), is_done), "it never happened");
}

/// The argument from the parent, if [`run_in_child`] started this process.
fn parent_argument() -> Option<String> {
    std::env::var("FANRAIL_TEST_CHILD").ok()
}

/// Runs the calling test again, in a process of its own.
fn run_in_child(word: &str, settings: &[(&str, &str)]) {
    let output = Command::new(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env("FANRAIL_TEST_CHILD", word)
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

/// GPU memory, or pinned host memory.
pub struct Buffer {
    pinned: Option<Pinned>,
    memory: Allocation,
}

impl Buffer {
    fn new(device: Device, len: usize) -> Self {
        let memory = Allocation::new(device, len, None).unwrap();
        let pin = || Pinned::new(GPU, memory.span().address, len).unwrap();
        Self { pinned: (device == Device::Host).then(pin), memory }
    }

    fn address(&self) -> u64 {
        self.pinned.as_ref().map_or(self.memory.span().address, Pinned::device_address)
    }

    fn write(&self, bytes: &[u8]) {
        // SAFETY: tests write only between launches.
        unsafe { self.memory.span().copy_in(0, bytes) }.unwrap();
    }

    fn read(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: tests read only between launches.
        unsafe { self.memory.span().copy_out(0, &mut bytes) }.unwrap();
        bytes
    }
}

/// The tests' operations stay within buffers that outlive their `Kernels`.
fn launch(kernels: &mut Kernels, ops: &[CopyOp<'_>]) -> Option<u64> {
    // SAFETY: as above.
    unsafe { kernels.launch(ops) }.unwrap()
}

fn launch_range(kernels: &mut Kernels, from: u64, to: u64, len: usize) -> Option<u64> {
    launch(kernels, &[CopyOp::Segments { from, to, list: &[Segment { src: 0, dst: 0, len }] }])
}

#[track_caller]
fn finish(kernels: &mut Kernels, number: Option<u64>) {
    eventually(|| kernels.finished().unwrap() >= number.unwrap());
}

fn new_stream() -> Stream {
    Stream::new(StreamPriority::Ordinary).unwrap()
}

/// The tests' streams are valid, here and below.
fn hold(stream: *mut c_void) -> Release {
    // SAFETY: as above.
    unsafe { hold_stream(stream) }.unwrap()
}

fn advance(counter: &Counter, stream: *mut c_void) {
    // SAFETY: as above.
    unsafe { counter.advance(stream) }.unwrap();
}

fn record(stream: *mut c_void) -> Event {
    // SAFETY: as above.
    unsafe { Event::record(stream) }.unwrap()
}
