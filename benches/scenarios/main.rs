//! Measurements that `fanrail bench` cannot make. Each prints one line of JSON, and `tools/speed`
//! holds them to their targets.
//!
//! ```sh
//! scripts/with-soft-efa cargo bench --bench scenarios -- urgent
//! ```
//!
//! They need soft-efa, whose faults and pacing they set by themselves. `SOFT_EFA_GBPS` changes the
//! pace, and `FANRAIL_FABRIC` the fabric. Payloads are not copied: the tests check the bytes.

mod bystanders;
mod failover;
mod footprint;
mod latency;
mod partner;
mod requests;
mod revoke;
mod setup;

use std::process::ExitCode;

use failover::{Fault, Side};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Scenario = fn() -> Result<serde_json::Value>;

const SCENARIOS: [(&str, Scenario); 20] = [
    ("trips", requests::trips),
    ("arrival", requests::arrival),
    ("messages-tcp", || requests::messages("tcp")),
    ("messages-efa", || requests::messages("efa")),
    ("scatter-crowded", || requests::scatter(false)),
    ("scatter-isolated", || requests::scatter(true)),
    ("rotations", bystanders::rotations),
    ("close-region", bystanders::close_region),
    ("shared-core", bystanders::shared_core),
    ("idle", footprint::idle),
    ("rail-memory", footprint::rail_memory),
    ("growth", footprint::growth),
    ("frozen-peer", latency::beside_frozen_peer),
    ("urgent", latency::urgent_behind_bulk),
    ("nic-fails", || failover::run(Fault::Fail, Side::Initiator)),
    ("nic-goes-silent", || failover::run(Fault::Silent, Side::Initiator)),
    ("remote-nic-fails", || failover::run(Fault::Fail, Side::Target)),
    ("remote-nic-goes-silent", || failover::run(Fault::Silent, Side::Target)),
    ("revoke-live", revoke::live),
    ("revoke-frozen", revoke::frozen),
];

fn main() -> ExitCode {
    // `cargo bench` adds a flag of its own.
    let arguments: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let names = SCENARIOS.map(|(name, _)| name).join(", ");
    let outcome = match &arguments[..] {
        [] => {
            eprintln!("skipped: no scenario was named; there are {names}");
            Ok(())
        }
        [flag, parent] if flag == partner::FLAG => partner::serve(parent),
        // soft-efa reads its settings once, so each scenario takes a process.
        _ => match SCENARIOS.iter().find(|(name, _)| arguments == [*name]) {
            Some((_, scenario)) => scenario().map(|figures| println!("{figures}")),
            None => Err(format!("name one of {names}").into()),
        },
    };
    outcome.inspect_err(|error| eprintln!("scenarios: {error}")).map_or(1, |()| 0).into()
}
