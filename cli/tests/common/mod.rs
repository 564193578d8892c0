//! Running the program as a user does.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Pid;

pub const HANG: Duration = Duration::from_secs(60);

pub fn fanrail(subcommand: &str, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fanrail"));
    command.arg(subcommand).args(flags.split_whitespace());
    // Tests run side by side, and would pin their workers to each other's cores.
    command.env("FANRAIL_PIN", "0").stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `None` where soft-efa has not been set up.
pub fn over_soft_efa(mut command: Command) -> Option<Command> {
    let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../build");
    let device = build.join("soft-efa/libsoft-efa.so");
    let libfabric = build.join("libfabric/lib/libfabric.so.1");
    if !device.exists() || !libfabric.exists() {
        let why = "the program's tests over EFA need `make soft-efa`";
        assert!(std::env::var_os("FANRAIL_TEST_NO_SKIP").is_none_or(|it| it.is_empty()), "{why}");
        // Unlike `eprintln!`, this is not captured by the test harness.
        let _ = std::io::stderr().write_all(format!("skipped: {why}\n").as_bytes());
        return None;
    }
    command.env("LD_PRELOAD", device).env("FANRAIL_LIBFABRIC", libfabric);
    Some(command)
}

/// A running `fanrail`, killed on drop.
pub struct Run(pub Child);

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < HANG, "still waiting for {what}");
        sleep(Duration::from_millis(10));
    }
}

/// Reads a byte at a time, so that what follows the line stays in the pipe.
pub fn line(pipe: impl Read) -> String {
    BufReader::with_capacity(1, pipe).lines().next().expect("the output ended").unwrap()
}

impl Run {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn address(&mut self) -> String {
        let line = line(self.0.stderr.as_mut().unwrap());
        line.strip_prefix("fanrail: listening on ").unwrap_or_else(|| panic!("{line}")).into()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn end(mut self) -> Ended {
        eventually("the run to end", || self.0.try_wait().unwrap().is_some());
        Ended {
            code: self.0.wait().unwrap().code(),
            stdout: std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap(),
            stderr: std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap(),
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A process's state and its parent.
pub fn status(pid: i32) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

pub fn run(command: &mut Command) -> Ended {
    Run::start(command).end()
}

pub fn children(parent: Pid) -> Vec<Pid> {
    let is_child = |pid: &i32| status(*pid).is_some_and(|it| it.1 as i32 == parent.as_raw_pid());
    let names = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    pids.filter(is_child).filter_map(Pid::from_raw).collect()
}
