//! A write is finished, or its failure is reported, however its file, region or process ends.

use std::fs;
use std::time::Duration;

use fanrail::{
    Access, Counter, Device, Engine, ErrorKind, Event, File, Layout, Pages, Queue, Region, Transfer,
};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};

use crate::seccomp::{install, step};
use crate::{Scratch, devices, fails, noise, region, run_again};

const PAGE: usize = 1 << 20;
/// More pages than there are buffers, so a write that is stopped leaves some out.
const PAGES: usize = 48;

fn page(device: Device) -> Region {
    region(device, &noise(PAGE, 1))
}

fn fill(file: &File, page: &Region) -> Transfer {
    file.write(page, Pages::new(PAGE, [0], [0]).layers(PAGES, 0, PAGE)).submit().unwrap()
}

fn is_full(scratch: &Scratch) -> bool {
    fs::read(&scratch.0).unwrap() == noise(PAGE, 1).repeat(PAGES)
}

/// A write that fails as `TimedOut`.
fn timing_out(file: &File, memory: &Region) -> Transfer {
    file.write(memory, Layout::range(0, 0, 1)).deadline(Duration::ZERO).submit().unwrap()
}

/// A write of four bytes that waits for the counter, with no deadline.
fn gated(file: &File, memory: &Region, counter: &Counter) -> Transfer {
    let write = file.write(memory, Layout::range(0, 0, 4)).layer_by_layer(counter, 0, 1);
    write.deadline(Duration::MAX).submit().unwrap()
}

/// Runs `program` on an empty file in another process, which then exits. Returns the file, and the
/// lines of standard error, apart from the notices of skipped tests.
fn exiting_after(program: impl FnOnce(File)) -> (Scratch, Vec<String>) {
    if let Some(path) = std::env::var_os("FANRAIL_TEST_FILE") {
        program(File::open(path, Access::Write).unwrap());
        std::process::exit(0);
    }
    let (scratch, _) = Scratch::holding(b"");
    let output = run_again("FANRAIL_TEST_FILE", scratch.name());
    let stderr = String::from_utf8(output.stderr).unwrap().replace(scratch.name(), "FILE");
    assert!(output.status.success(), "{}{stderr}", String::from_utf8_lossy(&output.stdout));
    (scratch, stderr.lines().filter(|it| !it.starts_with("skipped: ")).map(String::from).collect())
}

#[test]
fn closing_waits_for_writes_and_closes_every_clone() {
    let ((scratch, file), memory) = (Scratch::holding(b"...."), region(Device::Host, b"data"));
    let [for_write, for_read] = [(); 2].map(|()| Counter::new(Device::Host).unwrap());
    let (write, clone) = (gated(&file, &memory, &for_write), file.clone());
    let read = file.read(&memory, Layout::range(0, 0, 4)).layer_by_layer(&for_read, 0, 1);
    let read = read.submit().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while clone.size().is_ok() {
                std::thread::yield_now();
            }
            for_write.advance_now();
        });
        file.close().unwrap();
        write.poll().unwrap().unwrap();
    });
    assert_eq!(fs::read(&scratch.0).unwrap(), b"data");
    fails(
        clone.write(&memory, Layout::range(0, 0, 4)).submit(),
        ErrorKind::Closed,
        &[scratch.name()],
    );
    for_read.advance_now();
    read.wait().unwrap();
}

#[test]
fn closing_returns_the_failures_that_the_caller_has_not_been_given() {
    let ((scratch, file), memory) = (Scratch::holding(b""), region(Device::Host, b"data"));
    let (read_queue, unread_queue) = (Queue::new().unwrap(), Queue::new().unwrap());
    fails(timing_out(&file, &memory).wait(), ErrorKind::TimedOut, &[]);
    timing_out(&file, &memory).notify(&read_queue, 0).unwrap();
    let event = read_queue.wait_timeout(Duration::MAX).unwrap();
    assert!(matches!(event, Some(Event::Transfer { result: Err(_), .. })));
    gated(&file, &memory, &Counter::new(Device::Host).unwrap()).cancel();

    timing_out(&file, &memory).notify(&unread_queue, 0).unwrap();
    let held = timing_out(&file, &memory);
    while !format!("{held:?}").contains("TimedOut") {
        std::thread::yield_now();
    }
    (0..1000).for_each(|_| drop(timing_out(&file, &memory)));
    fails(file.close(), ErrorKind::TimedOut, &["1002 writes", scratch.name()]);
    file.close().unwrap();
    fails(held.wait(), ErrorKind::TimedOut, &[]);
}

#[test]
fn closing_returns_the_error_of_the_systems_close() {
    let (scratch, file) = Scratch::holding(b"");
    let as_on_a_full_server = || {
        let _listener = install(&[
            step(BPF_LD | BPF_ABS, 0, 0, 0),
            step(BPF_JMP | BPF_JEQ, libc::SYS_close as u32, 0, 1),
            step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EDQUOT as u32, 0, 0),
            step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        ]);
        file.close()
    };
    let closed = std::thread::scope(|scope| scope.spawn(as_on_a_full_server).join().unwrap());
    fails(closed, ErrorKind::DiskFull, &["cannot close", scratch.name()]);
}

#[test]
fn dropping_a_file_or_a_region_finishes_a_write_without_a_handle() {
    for device in devices() {
        let ((scratch, file), memory) = (Scratch::holding(b""), page(device));
        fill(&file, &memory);
        drop(file);
        assert!(is_full(&scratch));

        let (scratch, file) = Scratch::holding(b"");
        fill(&file, &memory);
        drop(memory);
        assert!(is_full(&scratch));
        file.close().unwrap();
    }
}

#[test]
fn closing_an_engine_finishes_a_write_without_a_handle() {
    let engine = Engine::builder().provider("tcp").pin(false).build().unwrap();
    let ((scratch, file), memory) =
        (Scratch::holding(b""), engine.alloc(Device::Host, PAGE).unwrap());
    memory.copy_in(0, &noise(PAGE, 1)).unwrap();
    fill(&file, &memory);
    engine.close();
    assert!(is_full(&scratch));
}

#[test]
fn dropping_a_file_lets_a_write_wait_for_its_counter() {
    let ((scratch, file), memory) = (Scratch::holding(b""), region(Device::Host, b"data"));
    let counter = Counter::new(Device::Host).unwrap();
    gated(&file, &memory, &counter);
    drop(file);
    counter.advance_now();
    drop(memory);
    assert_eq!(fs::read(&scratch.0).unwrap(), b"data");
}

#[test]
fn a_write_that_its_region_cancels_fails_the_close() {
    let counter = Counter::new(Device::Host).unwrap();
    for (keeps_handle, why) in [(true, "region was closed"), (false, "counter stopped")] {
        let ((scratch, file), memory) = (Scratch::holding(b""), region(Device::Host, b"data"));
        let _write = Some(gated(&file, &memory, &counter)).filter(|_| keeps_handle);
        memory.close().unwrap();
        fails(file.close(), ErrorKind::Cancelled, &[scratch.name(), why]);
    }
}

#[test]
fn a_failure_that_nobody_can_ask_for_is_printed_once() {
    let (_, lines) = exiting_after(|file| {
        let memory = region(Device::Host, b"data");
        let [outlives_the_file, is_waited_for] = [(); 2].map(|()| timing_out(&file, &memory));
        (0..3).for_each(|_| drop(timing_out(&file, &memory)));
        drop(file);
        is_waited_for.wait().unwrap_err();
        drop(outlives_the_file);
    });
    let cause = r#"the transfer with "FILE" took over 0ns"#;
    let expected = [
        format!(r#"fanrail: error: 3 writes to "FILE" failed. The first: {cause}"#),
        format!(r#"fanrail: error: a write to "FILE" failed: {cause}"#),
    ];
    assert_eq!(lines, expected);
}

#[test]
fn exit_finishes_writes_before_it_stops_their_engine() {
    let (scratch, lines) = exiting_after(|file| {
        let engine = Engine::builder().provider("tcp").pin(false).build().unwrap();
        let memory = engine.alloc(*devices().last().unwrap(), PAGE).unwrap();
        memory.copy_in(0, &noise(PAGE, 1)).unwrap();
        std::mem::forget((fill(&file, &memory), file, memory, engine));
    });
    assert!(is_full(&scratch) && lines.is_empty(), "{lines:?}");
}

#[test]
fn exit_gives_up_on_a_counter_that_has_stopped_and_says_so() {
    let (_, lines) = exiting_after(|file| {
        let (memory, counter) =
            (region(Device::Host, b"data"), Counter::new(Device::Host).unwrap());
        std::mem::forget((gated(&file, &memory, &counter), file, memory));
    });
    let why = "its counter stopped before layer 0";
    assert_eq!(lines, [format!(r#"fanrail: error: a write to "FILE" failed: {why}"#)]);
}
