//! Runs several engines' real state machines on a seeded, hostile network, with a virtual clock.
//!
//! [`run`] drives one seed. [`actions`] and [`faults`] make things happen, and [`checks`],
//! [`ledger`] and [`metrics`] hold the engines to the promises. [`scenarios`] checks trips and fairness,
//! and [`outages`] checks NICs that fail and recover.
//!
//! `FANRAIL_TEST_SEEDS` sets the seeds: `5000`, `1000..2000`, or `=42` for one.

mod actions;
mod addresses;
mod checks;
mod connections;
mod control;
mod copier;
mod faults;
mod ledger;
mod metrics;
mod net;
mod node;
mod outages;
mod rails;
mod run;
mod scenarios;
mod services;
mod workload;
mod world;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use self::ledger::Totals;
use self::world::World;

const DEFAULT_SEEDS: Range<u64> = 0..500;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FANRAIL_TEST_SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse().expect("FANRAIL_TEST_SEEDS is N, A..B or =N");
    match (text.strip_prefix('='), text.split_once("..")) {
        (Some(one), _) => number(one)..number(one) + 1,
        (_, Some((first, end))) => number(first)..number(end),
        _ => 0..number(&text),
    }
}

#[test]
fn the_promises_hold_under_every_fault() {
    let seeds = seeds();
    let (next, totals) = (AtomicU64::new(seeds.start), Mutex::new(Totals::default()));
    let failed = Mutex::new(Vec::new());
    let run = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < seeds.end
            && failed.lock().unwrap().is_empty()
        {
            match std::panic::catch_unwind(|| World::new(seed).run()) {
                Ok(seen) => totals.lock().unwrap().add(&seen),
                Err(_) => failed.lock().unwrap().push(seed),
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(run);
        }
    });
    if let Some(seed) = failed.lock().unwrap().iter().min() {
        panic!("seed {seed} failed; repeat it with FANRAIL_TEST_SEEDS=={seed}");
    }
    let totals = totals.into_inner().unwrap();
    println!("seeds {seeds:?}: {totals:#?}");
    if seeds.end - seeds.start >= DEFAULT_SEEDS.end {
        totals.assert_covered();
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..8 {
        assert_eq!(World::new(seed).run(), World::new(seed).run());
    }
}
