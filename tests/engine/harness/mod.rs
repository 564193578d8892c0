//! Runs each engine in a process of its own, which a test can steer, freeze and kill.
//!
//! A test's own process starts no engine. It sends closures to its children, and an assertion that
//! fails in one of them fails the test. Every wait ends after [`PATIENCE`].

mod far_guest;
pub mod gauges;
mod host;
mod log;
mod network;
mod pattern;
mod process;
mod setup;
mod traffic;

use std::fmt::Debug;
use std::io::Write;
use std::time::{Duration, Instant};

use fanrail::ErrorKind;

pub use self::far_guest::{far_guest, guest_shell};
pub use self::host::{Host, Node, TICKETLESS};
pub use self::log::{flushes, rotations, warnings};
pub use self::network::Network;
pub use self::pattern::{
    CANARY, PAGE, SLOT_BYTES, SLOTS, check, fill, holds, image, seed_of, slot,
};
pub use self::process::Process;
pub use self::setup::{Setup, chosen_libfabric};
pub use self::traffic::Traffic;

/// Stands for "does not hang", on a machine that is busy with other work.
pub const PATIENCE: Duration = Duration::from_secs(45);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Makes a test of a scenario on each of the named [`Setup`]s. Those after a semicolon need guests.
macro_rules! on {
    ($scenario:ident: $($setup:ident),* $(; $($in_guests:ident),+)?) => {
        mod $scenario {
            $($crate::harness::on!(@test $scenario $setup);)*
            $($($crate::harness::on!(@test $scenario $in_guests #[ignore = "`make test-verbs` runs it"]);)+)?
        }
    };
    (@test $scenario:ident $setup:ident $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
        fn $setup() {
            if let Some(setup) = $crate::harness::Setup::$setup() {
                super::$scenario(&setup);
            }
        }
    };
}

macro_rules! on_every_fabric {
    ($($scenario:ident),+ $(,)?) => {
        $($crate::harness::on!($scenario: tcp, efa_direct, efa; verbs);)+
    };
}

macro_rules! on_every_fabric_and_path {
    ($($scenario:ident),+ $(,)?) => {
        $($crate::harness::on!(
            $scenario: tcp, efa_direct, efa, packed, staged, local; verbs, verbs_packed, verbs_staged
        );)+
    };
}

pub(crate) use {on, on_every_fabric, on_every_fabric_and_path};

/// Writes past the test runner's capture, which hides the output of a test that passes.
pub fn say(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

pub fn skip(why: &str) {
    let is_forbidden = std::env::var_os("FANRAIL_TEST_NO_SKIP").is_some_and(|it| !it.is_empty());
    assert!(!is_forbidden, "FANRAIL_TEST_NO_SKIP is set, but {why}");
    say(&format!("skipped: {why}"));
}

/// The number in a variable that makes a test longer.
pub fn size_from(variable: &str) -> Option<usize> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} takes a number, not {text:?}")))
}

#[track_caller]
pub fn found<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = find() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(ms(1));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    found(what, || is_so().then_some(()));
}

/// Everything that `make` makes until it fails. Many threads share the waits for the engine's.
pub fn until_refused<T: Send>(make: impl Fn() -> fanrail::Result<T> + Sync) -> Vec<T> {
    let all = || std::iter::from_fn(|| make().ok()).collect::<Vec<_>>();
    let mut made: Vec<T> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..64).map(|_| scope.spawn(all)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    // Near the limit, they may all have been in each other's way.
    made.extend(all());
    made
}

/// Asserts the error's kind, and that its message has each of the words.
#[track_caller]
pub fn fails<T>(result: fanrail::Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("it succeeded instead of failing as {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is missing from: {error}");
    }
}

/// For a race that either of several causes may win.
#[track_caller]
pub fn fails_as_one_of<T: Debug>(result: fanrail::Result<T>, kinds: &[ErrorKind]) {
    let error = result.expect_err("it should have failed");
    assert!(kinds.contains(&error.kind()), "{:?} is not among {kinds:?}: {error}", error.kind());
}
