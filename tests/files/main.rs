//! Transfers with files, on the host and on a GPU if there is one.

mod closing;
mod confined;
mod durable;
mod failing;
mod lifetimes;
mod limits;
mod moving;
mod seccomp;
mod tensors;

use std::fmt::Debug;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};

use fanrail::{Access, Device, ErrorKind, File, Region};

/// A path that is removed on drop. The folder for temporary files may have no direct I/O.
struct Scratch(PathBuf);

impl Scratch {
    fn unused() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        Self(std::env::current_exe().unwrap().with_extension(name))
    }

    fn holding(bytes: &[u8]) -> (Self, File) {
        let scratch = Self::unused();
        fs::write(&scratch.0, bytes).unwrap();
        let file = File::open(&scratch.0, Access::ReadWrite).unwrap();
        (scratch, file)
    }

    fn name(&self) -> &str {
        self.0.to_str().unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0).or_else(|_| fs::remove_dir(&self.0));
    }
}

/// Runs the calling test again, alone in a process that has this variable.
fn run_again(variable: &str, value: &str) -> Output {
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]);
    let output = again.env(variable, value).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    errors.lines().filter_map(|line| line.strip_prefix("skipped: ")).for_each(skip);
    output
}

/// Runs the calling test again, alone in a process, and there runs `test`.
fn in_own_process(test: impl FnOnce()) {
    if std::env::var_os("FANRAIL_TEST_ALONE").is_some() {
        return test();
    }
    let output = run_again("FANRAIL_TEST_ALONE", "1");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Unlike `println!`, this is not hidden when the test passes.
fn skip(why: &str) {
    std::io::stderr().write_all(format!("skipped: {why}\n").as_bytes()).unwrap();
}

/// Takes a file out of the page cache.
fn evict(path: &Path) {
    let file = fs::File::open(path).unwrap();
    file.sync_data().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

fn devices() -> Vec<Device> {
    if fanrail::gpu_count() == 0 {
        skip("transfers between files and GPU memory need a GPU");
        return vec![Device::Host];
    }
    vec![Device::Host, Device::Cuda(0)]
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    // A debug build makes random bytes slowly, so a stretch of prime length repeats.
    let mut stretch = vec![0; 100_003];
    fastrand::Rng::with_seed(seed).fill(&mut stretch);
    stretch.repeat(len / stretch.len() + 1)[..len].to_vec()
}

fn region(device: Device, bytes: &[u8]) -> Region {
    let region = Region::alloc(device, bytes.len()).unwrap();
    region.copy_in(0, bytes).unwrap();
    region
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.copy_out(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn fails<T: Debug>(result: fanrail::Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    let has_words = words.iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == kind && has_words, "{error:?}");
}
