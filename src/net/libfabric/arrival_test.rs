//! Writes with immediate data between two workers' rails, on each provider, fabric and release.
//!
//! A process has one libfabric and one set of emulated devices, so each case runs in a child.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::Provider;
use crate::memory::Allocation;
use crate::net::ip::{Binding, Selection};
use crate::net::{Backend, BackendOptions, Rails, Registration, Sleeper};
use crate::os::clock::{MILLISECOND, NEVER};
use crate::proto::io::{
    Arrival, BATCH_OPS, Batch, Completion, Dest, Op, PostError, UNREAD_ARRIVALS, full_name,
};
use crate::proto::wire::{IpRoute, RailEndpoint};
use crate::types::{Device, Direction, GpuRegistration, PeerId, RegionId};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const REGION: RegionId = RegionId(1);
const PIECE: usize = 64;
const PIECES: usize = UNREAD_ARRIVALS;

/// The order of the fields closes the endpoint first and frees the memory last.
struct Side {
    rails: Box<dyn Rails>,
    registration: Registration,
    memory: Allocation,
    endpoint: RailEndpoint,
    completions: Vec<Completion>,
    arrivals: Vec<Arrival>,
}

impl Side {
    fn new(provider: &Provider) -> Self {
        let (mut rails, registrar) = provider.open_rails(&provider.info().nics[..1]).unwrap();
        let endpoint = rails.open().unwrap().rails.remove(0).unwrap();
        let memory = Allocation::new(Device::Host, PIECES * PIECE, None).unwrap();
        // SAFETY: the registration is dropped before the memory.
        let registration =
            unsafe { registrar.register(REGION, *memory.span(), GpuRegistration::Auto) }.unwrap();
        Self { rails, registration, memory, endpoint, completions: vec![], arrivals: vec![] }
    }

    fn resolve(&mut self, other: &Self, is_tcp: bool) -> Dest {
        let route = is_tcp.then_some(IpRoute { local: LOOPBACK, remote: LOOPBACK });
        self.rails.resolve(0, PeerId(1), &full_name(route, &other.endpoint.endpoint)).unwrap()
    }

    fn last_word_of(&self, piece: usize) -> *mut u32 {
        (self.memory.span().address as usize + (piece + 1) * PIECE - 4) as *mut u32
    }

    /// Returns whether the rail reported anything.
    fn reap(&mut self) -> bool {
        let before = self.completions.len() + self.arrivals.len();
        self.rails.reap(0, &mut self.completions, &mut self.arrivals);
        self.completions.len() + self.arrivals.len() > before
    }
}

struct Pair {
    sender: Side,
    target: Side,
    dest: Dest,
    /// A write completes only while its target polls.
    needs_polling: bool,
}

fn immediate_of(piece: usize) -> u32 {
    0xfedc_0000 | piece as u32
}

fn until(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_micros(20));
    }
}

impl Pair {
    fn post(&mut self, pieces: std::ops::Range<usize>, has_immediates: bool) {
        let op = |piece: usize| {
            let (slot, at) = ((piece % BATCH_OPS) as u32, piece * PIECE);
            Op { slot, len: PIECE as u32, local: at, remote: at }
        };
        let (ops, immediates): (Vec<_>, Vec<_>) =
            pieces.map(|piece| (op(piece), immediate_of(piece))).unzip();
        let remote_key = self.target.rails.keys(REGION)[0] ^ self.target.endpoint.key_mask;
        let mut posted = 0;
        until(|| {
            let batch = Batch {
                rail: 0,
                dest: self.dest,
                direction: Direction::Write,
                region: Some(REGION),
                remote_base: self.target.registration.base,
                remote_key,
                ops: &ops[posted..],
                immediates: if has_immediates { &immediates[posted..] } else { &[] },
            };
            let Err((more, error)) = self.sender.rails.post(&batch) else { return true };
            assert!(matches!(error, PostError::Busy), "{error:?}");
            posted += more;
            self.poll();
            false
        });
    }

    fn poll(&mut self) {
        self.sender.reap();
        if self.needs_polling {
            self.target.reap();
        }
    }

    fn complete(&mut self, count: usize) {
        until(|| {
            self.poll();
            self.sender.completions.len() >= count
        });
        assert!(self.sender.completions.drain(..).all(|it| it.fault.is_none()));
        assert!(self.sender.arrivals.is_empty() && self.target.completions.is_empty());
    }

    fn write(&mut self, pieces: std::ops::Range<usize>, has_immediates: bool) {
        self.post(pieces.clone(), has_immediates);
        self.complete(pieces.len());
    }

    fn a_plain_write_is_no_arrival(&mut self) {
        self.write(0..BATCH_OPS, false);
        assert!(!self.target.reap() && self.target.arrivals.is_empty());
    }

    fn every_unread_arrival_is_kept_and_has_its_bytes(&mut self) {
        for piece in 0..PIECES {
            // SAFETY: the word is inside the memory, and no operation is in flight.
            unsafe { self.sender.last_word_of(piece).write_volatile(!immediate_of(piece)) };
        }
        (0..PIECES).step_by(BATCH_OPS).for_each(|at| self.write(at..at + BATCH_OPS, true));
        while self.target.reap() {}
        let mut arrivals = std::mem::take(&mut self.target.arrivals);
        arrivals.sort_by_key(|it| it.immediate);
        assert_eq!(arrivals.len(), PIECES);
        for (piece, arrival) in arrivals.iter().enumerate() {
            assert_eq!(arrival.immediate, immediate_of(piece));
            assert!(arrival.len == PIECE as u32 || (self.needs_polling && arrival.len == 0));
            // SAFETY: as above.
            let word = unsafe { self.target.last_word_of(piece).read_volatile() };
            assert_eq!(word, !immediate_of(piece));
        }
    }

    fn an_arrival_wakes_a_target_that_then_sleeps_again(&mut self) {
        let mailbox = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let mut sleeper = Sleeper::default();
        // Returns whether an endpoint ended the sleep, and whether it lasted its whole time.
        let mut sleep = |side: &mut Side, time| {
            let (mailbox, started) = (std::os::fd::AsFd::as_fd(&mailbox), Instant::now());
            let is_woken = sleeper.sleep(&mut *side.rails, mailbox, time, NEVER);
            (is_woken, started.elapsed() >= Duration::from_nanos(time))
        };
        for piece in 0..3 {
            // The target must come to rest: three sleeps in a row that nothing cuts short.
            until(|| {
                self.target.reap();
                (0..3).all(|_| sleep(&mut self.target, 20 * MILLISECOND) == (false, true))
            });
            // Only the descriptor is watched, so that no call can find the arrival by polling.
            let mut descriptor = None;
            self.target.rails.prepare_to_wait(&mut |wait| {
                let crate::net::sleep::Wait::On(fd) = wait else { panic!("it cannot sleep") };
                descriptor = Some(fd.try_clone_to_owned().unwrap());
            });
            let descriptor = descriptor.unwrap();
            self.post(piece..piece + 1, true);
            until(|| {
                use rustix::event::{PollFd, PollFlags, Timespec, poll};
                self.sender.reap();
                poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default()))
                    == Ok(1)
            });
            self.complete(1);
            while self.target.reap() {}
            let arrived: Vec<_> = self.target.arrivals.drain(..).map(|it| it.immediate).collect();
            assert_eq!(arrived, [immediate_of(piece)]);
        }
    }

    fn a_fence_discards_unread_arrivals(&mut self) {
        self.write(0..BATCH_OPS, true);
        self.target.arrivals.clear();
        until(|| self.target.rails.prepare_rotation());
        self.target.rails.close();
        assert!(!self.target.reap());
        until(|| self.target.rails.open().is_some());
        assert!(!self.target.reap());
    }
}

/// A region that is slow to register makes a worker open all the spare endpoints that it may.
fn spare_endpoints_leave_descriptors_free(provider: &Provider) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let open_files = || std::fs::read_dir("/proc/self/fd").unwrap().count() as u64;
    let memory = Allocation::new(Device::Host, 256 << 20, None).unwrap();
    let (mut rails, registrar) = provider.open_rails(&provider.info().nics[..1]).unwrap();
    rails.open().unwrap();
    // SAFETY: the registration is dropped before the memory.
    let _registration =
        unsafe { registrar.register(REGION, *memory.span(), GpuRegistration::Auto) }.unwrap();
    let before = open_files();
    let limit = Some(2 * (before + 10));
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    rails.keys(REGION);
    assert!((before + 3..before + 24).contains(&open_files()), "{before}, {}", open_files());
}

fn in_child(name: &str, has_immediates: bool) {
    let libfabric = std::env::var_os("FANRAIL_LIBFABRIC").map(PathBuf::from);
    let is_tcp = name == "tcp";
    let provider = Provider::choose(&BackendOptions {
        libfabric: libfabric.as_deref(),
        provider: is_tcp.then_some(name),
        fabric: (!is_tcp).then_some(name),
        binding: &|| Binding::new(Selection::One(LOOPBACK), None),
        may_use_gpus: false,
        allow_emulation: true,
        always_flushes: false,
        paths: Default::default(),
    })
    .unwrap();
    assert_eq!(provider.info().capabilities.has_immediates, has_immediates);
    let (mut sender, mut target) = (Side::new(&provider), Side::new(&provider));
    target.resolve(&sender, is_tcp);
    let dest = sender.resolve(&target, is_tcp);
    let needs_polling = provider.info().capabilities.places_writes_in_software();
    let mut pair = Pair { sender, target, dest, needs_polling };
    pair.a_plain_write_is_no_arrival();
    if has_immediates {
        pair.every_unread_arrival_is_kept_and_has_its_bytes();
        pair.an_arrival_wakes_a_target_that_then_sleeps_again();
        pair.a_fence_discards_unread_arrivals();
    }
    if has_immediates && name == "efa-direct" {
        spare_endpoints_leave_descriptors_free(&provider);
    }
}

/// The libfabric releases that set-up has installed, whose tcp is newer than the system's.
fn releases(build: &Path) -> Vec<PathBuf> {
    let folders = std::fs::read_dir(build).into_iter().flatten().flatten();
    let libraries = folders
        .filter(|it| it.file_name().to_string_lossy().starts_with("libfabric"))
        .map(|it| it.path().join("lib/libfabric.so.1"));
    libraries.filter(|it| it.exists()).collect()
}

#[test]
fn immediate_data_arrives_wherever_it_is_offered() {
    if let Ok(case) = std::env::var("FANRAIL_TEST_CASE") {
        let (name, has_immediates) = case.split_once(' ').unwrap();
        return in_child(name, has_immediates == "true");
    }
    let run = |name: &str, has_immediates: bool, variables: &[(&str, &str)]| {
        let output = Command::new(std::env::current_exe().unwrap())
            .arg("immediate_data_arrives_wherever_it_is_offered")
            .env_remove("FANRAIL_LIBFABRIC")
            .env("FANRAIL_TEST_CASE", format!("{name} {has_immediates}"))
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let said = [output.stdout, output.stderr].concat();
        let said = String::from_utf8_lossy(&said);
        assert!(
            said.contains("1 passed") && output.status.success(),
            "{name} {variables:?}\n{said}"
        );
    };
    run("tcp", true, &[]);

    let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("build");
    let (soft_efa, releases) = (build.join("soft-efa/libsoft-efa.so"), releases(&build));
    if !soft_efa.exists() || releases.is_empty() {
        assert!(std::env::var_os("FANRAIL_TEST_NO_SKIP").is_none(), "soft-efa is missing");
        crate::os::process::print_line("skipped: arrivals on EFA, as soft-efa is missing");
        return;
    }
    for library in &releases {
        let library = ("FANRAIL_LIBFABRIC", library.to_str().unwrap());
        run("tcp", true, &[library]);
        let efa = |fabric, has_immediates, variable| {
            let device = ("LD_PRELOAD", soft_efa.to_str().unwrap());
            run(fabric, has_immediates, &[library, device, ("SOFT_EFA_JITTER_US", "50"), variable]);
        };
        for fabric in ["efa-direct", "efa"] {
            efa(fabric, true, ("FI_EFA_USE_DATA_PATH_DIRECT", "1"));
            efa(fabric, true, ("FI_EFA_USE_DATA_PATH_DIRECT", "0"));
            efa(fabric, false, ("FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0"));
        }
        efa("efa", false, ("SOFT_EFA_UNSOLICITED", "0"));
        efa("efa", false, ("FI_EFA_USE_DEVICE_RDMA", "0"));
    }
}
