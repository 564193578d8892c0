//! Tests of the `gds` path's decisions, against a mock of cuFile, and against the real one on a
//! GPU.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, process};

use crate::error::{ErrorKind, Result};
use crate::files::cufile::{CuFile, FORCE_COMPAT_MODE, USE_PCI_P2PDMA};
use crate::files::path_choice::{self, GdsSupport, PathQuery};
use crate::files::{FilePart, FileService, FileTransfer, IoContext, IoPath, IoPlanner, OpenFile};
use crate::gpu;
use crate::layout::Layout;
use crate::memory::Allocation;
use crate::os::clock::{self, SECOND};
use crate::os::outcome;
use crate::os::process::print_line;
use crate::os::sync::Quota;
use crate::types::{Access, Device, Direction, Path, Priority};

/// Three chunks.
const BYTES: usize = 17 << 20;

/// A folder and the bytes of its data file. It lies beside the test's program, because the folder
/// for temporary files may have no direct I/O.
struct Folder(PathBuf, Vec<u8>);

impl Folder {
    fn new(name: &str) -> Option<Self> {
        let path =
            std::env::current_exe().unwrap().with_extension(format!("{name}{}", process::id()));
        fs::create_dir(&path).unwrap();
        let bytes = Vec::from_iter(1..=251).repeat(BYTES / 251 + 1)[..BYTES].to_vec();
        let folder = Self(path, bytes);
        fs::write(folder.0.join("data"), &folder.1).unwrap();
        if folder.open().direct().is_none() {
            print_line("skipped: the tests of cuFile need a file system with direct I/O");
            return None;
        }
        Some(folder)
    }

    fn open(&self) -> Arc<OpenFile> {
        Arc::new(OpenFile::new(&self.0.join("data"), Access::ReadWrite, false).unwrap())
    }

    fn mock_cufile(&self, script: [c_int; 4]) -> Result<&'static CuFile, String> {
        let (source, library) = (self.0.join("cufile.c"), self.0.join("cufile.so"));
        if !library.exists() {
            fs::write(&source, include_str!("cufile.c")).unwrap();
            let mut cc = process::Command::new("cc");
            assert!(
                cc.args(["-shared", "-fPIC", "-o"])
                    .args([&library, &source])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let name = CString::new(library.as_os_str().as_bytes()).unwrap();
        // SAFETY: the library is ours, its script is four ints, and none of its calls is running.
        unsafe {
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW);
            libc::dlsym(library, c"script".as_ptr()).cast::<[c_int; 4]>().write(script);
        }
        CuFile::load(&[&library]).map(|it| &*Box::leak(Box::new(it)))
    }

    /// Runs a transfer on this path, whatever the choice would have been. After a success, it
    /// checks the bytes.
    fn run(
        &self,
        device: Device,
        file: &Arc<OpenFile>,
        direction: Direction,
        route: IoPath,
    ) -> Result<Path> {
        let memory = Allocation::new(device, BYTES, None).unwrap();
        if direction == Direction::Write {
            fs::write(&file.path, []).unwrap();
            // SAFETY: the memory is ours alone.
            unsafe { memory.span().copy_in(0, &self.1) }.unwrap();
        }
        let (service, (promise, outcome)) =
            (FileService::for_device(device, 16).unwrap(), outcome::promise());
        let part =
            FilePart { base: memory.span().address as usize, layout: Layout::range(0, 0, BYTES) };
        let (file, priority, cancel_token) =
            (file.clone(), Priority::Normal, service.cancel_token());
        service.submit(FileTransfer {
            context: Arc::new(IoContext { file, direction, priority, cancel_token }),
            planner: IoPlanner::new(direction, vec![part]),
            path: route,
            gate: None,
            needs_flush: false,
            bytes: BYTES,
            submitted_at: clock::now(),
            deadline: clock::now() + 120 * SECOND,
            permit: Arc::<Quota>::default().permit(1).unwrap(),
            promise,
            guards: Vec::new(),
        });
        let (path, mut found) = (outcome.wait()?.path, vec![0; BYTES]);
        // SAFETY: the transfer has ended.
        unsafe { memory.span().copy_out(0, &mut found) }.unwrap();
        assert!(found == self.1 && fs::read(self.0.join("data")).unwrap() == self.1);
        Ok(path)
    }

    /// Checks that requiring `gds` fails with these words, and that otherwise `posix` carries the
    /// bytes.
    fn is_never_gds(&self, device: Device, cufile: impl Fn() -> &'static CuFile, words: &str) {
        for direction in [Direction::Read, Direction::Write] {
            let route = |may_fall_back| IoPath::Gds { cufile: cufile(), may_fall_back };
            let error = self.run(device, &self.open(), direction, route(false)).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains(words),
                "{error}"
            );
            let file = self.open();
            assert_eq!(self.run(device, &file, direction, route(true)).unwrap(), Path::Posix);
            assert!(file.gds_refusal.get().is_some());
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

#[test]
fn gds_is_reported_only_when_every_call_was_counted_as_direct() {
    let Some(folder) = Folder::new("evidence") else { return };
    for (version, then, direction) in
        [(1150, b'n', Direction::Read), (1200, b'p', Direction::Write)]
    {
        let cufile = folder.mock_cufile([version, 0, 0, then.into()]).unwrap();
        let route = IoPath::Gds { cufile, may_fall_back: true };
        assert_eq!(folder.run(Device::Host, &folder.open(), direction, route).unwrap(), Path::Gds);
    }
    for (honest_calls, then, words) in [
        (2, b'c', "compatibility mode"),
        (0, b'm', "compatibility mode"),
        (0, b'r', "another device"),
        (0, b'-', "do not show"),
        (0, b'e', "error 5030"),
    ] {
        let cufile = || folder.mock_cufile([1150, 0, honest_calls, then.into()]).unwrap();
        folder.is_never_gds(Device::Host, cufile, words);
    }
}

#[test]
fn the_choice_rules_gds_out_with_a_reason() {
    let Some(folder) = Folder::new("choice") else { return };
    let file = folder.open();
    let ask = |script: [c_int; 2], has_nvidia_fs, change: fn(&mut PathQuery<'_>)| {
        let load = |_| folder.mock_cufile([script[0], script[1], 0, 0]);
        let mut query = PathQuery {
            file: &file,
            device: Device::Cuda(0),
            mean_piece_bytes: 1 << 20,
            is_unaligned: &|| false,
            may_use_posix: true,
        };
        change(&mut query);
        let setup = GdsSupport { has_nvidia_fs, has_p2pdma: false, load: &load };
        let left_to_us = setup.choose(&query).unwrap().path();
        let required = setup.choose(&PathQuery { may_use_posix: false, ..query });
        (left_to_us, required.map(IoPath::path).map_err(|why| why.to_string()))
    };
    let (as_is, fine): (fn(&mut PathQuery<'_>), _) = (|_| {}, [1150, 0]);
    assert_eq!(ask(fine, true, as_is), (Path::Gds, Ok(Path::Gds)));
    assert_eq!(ask(fine, true, |it| it.mean_piece_bytes = 8192), (Path::Posix, Ok(Path::Gds)));
    assert_eq!(ask([1150, 1 << USE_PCI_P2PDMA], false, as_is), (Path::Posix, Ok(Path::Gds)));
    let refused = |(left_to_us, required): (Path, Result<Path, String>), words| {
        assert!(
            left_to_us == Path::Posix && required.as_ref().unwrap_err().contains(words),
            "{required:?}"
        );
    };
    refused(ask(fine, false, as_is), "compatibility mode: nvidia-fs is not loaded");
    refused(ask([1150, 1 << FORCE_COMPAT_MODE], true, as_is), "settings force");
    refused(ask([9990, 0], true, as_is), "9.99 are unknown");
    refused(ask(fine, true, |it| it.device = Device::Host), "not GPU memory");
    refused(ask(fine, true, |it| it.is_unaligned = &|| true), "not aligned");
    file.gds_refusal.set("it fell back before".into()).unwrap();
    refused(ask(fine, true, as_is), "fell back before");
    assert!(CuFile::load(&["libno-such.so"]).err().unwrap().contains("not installed"));
    assert!(CuFile::load(&["libc.so.6"]).err().unwrap().contains("needs 1.15"));
}

#[test]
fn the_real_cufile_is_caught_in_compatibility_mode() {
    let device = Device::Cuda(0);
    let cufile = match (gpu::count() > 0).then(|| path_choice::load(device)) {
        Some(Ok(cufile)) if !GdsSupport::here().has_nvidia_fs && !GdsSupport::here().has_p2pdma => {
            cufile
        }
        Some(Err(why)) => return print_line(&format!("skipped: {why}")),
        _ => {
            return print_line("skipped: the test of cuFile needs a GPU without GPUDirect Storage");
        }
    };
    let Some(folder) = Folder::new("real") else { return };
    let file = folder.open();
    if let Err(why) = cufile.register(file.direct().unwrap()).map(drop) {
        folder.is_never_gds(device, || cufile, &why);
        return print_line(&format!(
            "skipped: the counts of cuFile, which refuses this disk: {why}"
        ));
    }
    folder.is_never_gds(device, || cufile, "ran in compatibility mode");
    for direction in [Direction::Read, Direction::Write] {
        let counts = cufile.counts(direction).unwrap();
        println!("cuFile {}, {direction:?}: {counts:?}", cufile.version);
        assert!(counts.posix > 0 && counts.direct == 0);
    }
}
