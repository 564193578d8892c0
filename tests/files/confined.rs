//! A process that may not use io_uring, as in a container, and whose disk fails or hangs on demand.

use std::os::fd::OwnedFd;
use std::time::Duration;

use fanrail::{Device, ErrorKind, File, Layout, Priority, Region};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, SECCOMP_RET_ERRNO};

use crate::moving::{compare_with_a_model, write_between_neighbours};
use crate::seccomp::{install, step};
use crate::{Scratch, contents, devices, fails, in_own_process, region, skip};

/// I/O fails within 4 GiB from the first offset, and hangs within 4 GiB from the second.
const BROKEN: usize = 1 << 32;
const HUNG: usize = 2 << 32;

const SYS_CACHESTAT: u32 = 451;
const SOON: Duration = Duration::from_millis(200);

/// Confines this thread and those that it starts. Calls hang until the result is dropped.
fn confine(flush_fails: bool) -> OwnedFd {
    let (load, answer) = (|at| step(BPF_LD | BPF_ABS, at, 0, 0), |it| step(BPF_RET, it, 0, 0));
    let when = |value: u32, action| [step(BPF_JMP | BPF_JEQ, value, 0, 1), answer(action)];
    let (allow, refuse) = (libc::SECCOMP_RET_ALLOW, |errno: i32| SECCOMP_RET_ERRNO | errno as u32);
    let program = [
        &[load(0)][..],
        &when(libc::SYS_io_uring_setup as u32, refuse(libc::EPERM)),
        &when(SYS_CACHESTAT, refuse(libc::ENOSYS)),
        &when(libc::SYS_fdatasync as u32, if flush_fails { refuse(libc::EIO) } else { allow }),
        &[step(BPF_JMP | BPF_JEQ, libc::SYS_pread64 as u32, 1, 0)],
        &[step(BPF_JMP | BPF_JEQ, libc::SYS_pwrite64 as u32, 0, 5)],
        // The upper half of the fourth argument.
        &[load(16 + 3 * 8 + 4)],
        &when((BROKEN >> 32) as u32, refuse(libc::EIO)),
        &when((HUNG >> 32) as u32, libc::SECCOMP_RET_USER_NOTIF),
        &[answer(allow)],
    ]
    .concat();
    install(&program)
}

fn has_io_uring() -> bool {
    let mut links =
        std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|fd| fd.path().read_link());
    links.any(|link| link.is_ok_and(|it| it.to_string_lossy().contains("io_uring")))
}

fn sparse() -> (Scratch, File) {
    let (scratch, file) = Scratch::holding(b"head");
    std::fs::File::options().write(true).open(&scratch.0).unwrap().set_len(3 << 32).unwrap();
    (scratch, file)
}

#[test]
fn io_uring_is_used_where_it_is_allowed() {
    in_own_process(|| match io_uring::IoUring::new(1).map(drop) {
        Ok(()) => {
            compare_with_a_model(&Scratch::unused().0, Device::Host, 1..2);
            assert!(has_io_uring());
        }
        Err(why) => skip(&format!("this machine has no io_uring: {why}")),
    });
}

#[test]
fn threads_do_the_same_without_io_uring() {
    in_own_process(|| {
        let _confined = confine(false);
        devices().into_iter().for_each(|it| compare_with_a_model(&Scratch::unused().0, it, 30..38));
        write_between_neighbours(&Scratch::unused().0);
        assert!(!has_io_uring());
    });
}

#[test]
fn an_io_error_is_named_and_only_a_durable_write_flushes() {
    in_own_process(|| {
        let (_confined, (scratch, file)) = (confine(true), sparse());
        let (memory, at) = (region(Device::Host, &[1; 8192]), BROKEN + 65536);
        let words = |verb| [verb, scratch.name(), "at offset 4295032832", "Input/output error"];
        let read = file.read(&memory, Layout::range(at, 0, 8192)).submit().unwrap();
        fails(read.wait(), ErrorKind::Io, &words("read"));
        let write = |to| file.write(&memory, Layout::range(0, to, 8192));
        fails(write(at).submit().unwrap().wait(), ErrorKind::Io, &words("write"));
        write(0).submit().unwrap().wait().unwrap();
        fails(
            write(0).durable(true).submit().unwrap().wait(),
            ErrorKind::Io,
            &["flush", scratch.name()],
        );
    });
}

#[test]
fn a_hung_disk_holds_up_only_the_writes_that_it_has() {
    in_own_process(|| {
        let (hung, (_scratch, file)) = (confine(false), sparse());
        let (large, small) =
            (Region::alloc(Device::Host, 1 << 30).unwrap(), region(Device::Host, b"...."));
        let write = file.write(&small, Layout::range(0, HUNG, 4)).submit().unwrap();
        let bulk = file.read(&large, Layout::range(HUNG, 0, 1 << 30)).priority(Priority::Bulk);
        let bulk = bulk.deadline(5 * SOON).submit().unwrap();
        fails(bulk.wait(), ErrorKind::TimedOut, &[]);
        large.close().unwrap();

        // The disk still has the bulk read's buffers, and the other priorities have their own.
        let other = region(Device::Host, b"....");
        let urgent = file.read(&other, Layout::range(0, 0, 4)).priority(Priority::Urgent);
        urgent.submit().unwrap().wait().unwrap();
        assert_eq!(contents(&other), b"head");

        // The write must not end yet, because it could still change the file.
        assert!(write.cancel().wait_timeout(SOON).is_none());
        drop(hung);
        fails(write.wait(), ErrorKind::Cancelled, &[]);
    });
}
