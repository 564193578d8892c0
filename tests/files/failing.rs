//! Each kind of trouble has its own error, with the path and the offset.

use std::ffi::{CStr, CString};
use std::os::unix::fs::PermissionsExt;
use std::{fs, ptr};

use fanrail::{Access, Counter, Device, ErrorKind, File, Layout, Path, Region, RegionOptions};

use crate::moving::compare_with_a_model;
use crate::{Scratch, contents, devices, evict, fails, noise, region, skip};

/// Runs on a thread of its own, which alone sees a new file system at the folder.
fn with_mount(kind: &CStr, options: &CStr, test: impl FnOnce(&std::path::Path) + Send) {
    let folder = Scratch::unused();
    fs::create_dir(&folder.0).unwrap();
    let (name, private) = (CString::new(folder.name()).unwrap(), libc::MS_REC | libc::MS_PRIVATE);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: the arguments are C strings, and each call is made only in the new namespace.
            let is_mounted = unsafe {
                libc::unshare(libc::CLONE_NEWNS) == 0
                    && libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null())
                        == 0
                    && libc::mount(
                        kind.as_ptr(),
                        name.as_ptr(),
                        kind.as_ptr(),
                        0,
                        options.as_ptr().cast(),
                    ) == 0
            };
            match is_mounted {
                true => test(&folder.0),
                false => skip(&format!("the tests on a {kind:?} need the right to mount one")),
            }
        });
    });
}

#[test]
fn a_full_disk_is_named_and_the_file_works_again_with_room() {
    with_mount(c"tmpfs", c"size=1m", |folder| {
        let (path, memory) = (folder.join("full"), region(Device::Host, &noise(2 << 20, 1)));
        let file = File::create_new(&path).unwrap();
        let write = |len| file.write(&memory, Layout::range(0, 0, len)).submit().unwrap().wait();
        fails(
            write((1 << 20) + 5000),
            ErrorKind::DiskFull,
            &[path.to_str().unwrap(), "at offset 10"],
        );
        fs::write(&path, []).unwrap();
        write(70_000).unwrap();
        assert!(fs::read(&path).unwrap() == noise(70_000, 1));
    });
}

#[test]
fn a_file_system_without_direct_io_works() {
    with_mount(c"ramfs", c"", |folder| {
        compare_with_a_model(&folder.join("data"), Device::Host, 20..24)
    });
}

#[test]
fn a_short_file_is_refused_at_once_or_found_later() {
    for device in devices() {
        let ((scratch, file), memory) =
            (Scratch::holding(&noise(20_000, 1)), region(device, &[7; 30_000]));
        let refused = file.read(&memory, Layout::range(1, 0, 20_000)).submit();
        fails(refused, ErrorKind::ShortFile, &[scratch.name(), "ends at offset 20000", "20001"]);
        assert_eq!(contents(&memory), [7; 30_000]);

        let gate = Counter::new(Device::Host).unwrap();
        let read =
            file.read(&memory, Layout::range(0, 0, 20_000)).layer_by_layer(&gate, 0, 1).submit();
        fs::write(&scratch.0, noise(5000, 1)).unwrap();
        evict(&scratch.0);
        gate.advance_now();
        fails(read.unwrap().wait(), ErrorKind::ShortFile, &[scratch.name(), "ends at offset 5000"]);
    }
}

#[test]
fn a_missing_permission_is_named() {
    let ((scratch, _), memory) = (Scratch::holding(b"kept"), region(Device::Host, b"lost"));
    let (kind, layout) = (ErrorKind::PermissionDenied, || Layout::range(0, 0, 4));
    let reader = File::open(&scratch.0, Access::Read).unwrap();
    fails(
        reader.write(&memory, layout()).submit(),
        kind,
        &[scratch.name(), "offset 4", "only for reading"],
    );
    let writer = File::open(&scratch.0, Access::Write).unwrap();
    fails(writer.read(&memory, layout()).submit(), kind, &["only for writing"]);
    assert_eq!(fs::read(&scratch.0).unwrap(), b"kept");

    fs::set_permissions(&scratch.0, fs::Permissions::from_mode(0o000)).unwrap();
    let as_nobody = || {
        // SAFETY: it only takes root's rights from this thread, and does nothing for another user.
        unsafe { libc::setfsuid(65534) };
        fails(File::open(&scratch.0, Access::Read), kind, &[scratch.name()]);
    };
    std::thread::scope(|scope| drop(scope.spawn(as_nobody)));
}

#[test]
fn what_is_not_a_file_is_refused_without_waiting() {
    let ((taken, _), fifo) = (Scratch::holding(b"kept"), Scratch::unused());
    fails(File::create_new(&taken.0), ErrorKind::AlreadyExists, &[taken.name()]);
    assert_eq!(fs::read(&taken.0).unwrap(), b"kept");
    fails(File::open(&fifo.0, Access::Read), ErrorKind::NotFound, &[fifo.name()]);
    for (path, errno) in [(fifo.name(), libc::ENOENT), (".", libc::EISDIR)] {
        let error = File::open(path, Access::Read).unwrap_err();
        assert_eq!((error.raw_os_error(), error.path()), (Some(errno), Some(path.as_ref())));
    }
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo.0, 0o600.into()).unwrap();
    for path in [fifo.name(), ".", "a\0b"] {
        fails(File::open(path, Access::Read), ErrorKind::InvalidArgument, &[]);
    }
}

#[test]
fn a_transfer_that_makes_no_sense_is_refused() {
    let ((_scratch, file), memory) = (Scratch::holding(b"kept"), region(Device::Host, b"mine"));
    let read = || file.read(&memory, Layout::range(0, 0, 4));
    fails(
        read().and(&memory, Layout::range(0, 1, 4)).submit(),
        ErrorKind::OutOfRange,
        &["in part 1"],
    );
    fails(
        file.write(&memory, Layout::range(0, usize::MAX - 9, 4)).submit(),
        ErrorKind::OutOfRange,
        &[],
    );
    fails(read().durable(true).submit(), ErrorKind::InvalidArgument, &["only a write"]);
    fails(read().path(Path::Gds).submit(), ErrorKind::Unavailable, &["not GPU memory"]);
    fails(read().path(Path::Direct).submit(), ErrorKind::Unavailable, &["posix or gds"]);
    fails(memory.publish("kv", Access::Read), ErrorKind::InvalidArgument, &["only for files"]);
    // SAFETY: the other region outlives this one.
    let fixed =
        unsafe { Region::register_with(memory.as_ptr(), 4, &RegionOptions::new().read_only(true)) };
    fails(
        file.read(&fixed.unwrap(), Layout::range(0, 0, 4)).submit(),
        ErrorKind::Refused,
        &["read-only"],
    );
    if let [_, gpu] = devices()[..] {
        let mixed = read().and(&region(gpu, b"more"), Layout::range(0, 0, 4)).submit();
        fails(mixed, ErrorKind::InvalidArgument, &["a transfer for each"]);
    }
    assert_eq!(contents(&memory), b"mine");
}
