//! The bandwidth of a steady stream, before and after one of four paced NICs dies.

use std::ops::Range;
use std::time::{Duration, Instant};

use fanrail::{Event, Layout, Queue};
use serde_json::{Value, json};

use crate::Result;
use crate::partner::Process;
use crate::setup::{BATCH_BYTES, BenchEngine, NICS, PAGE_BYTES, emulate, pace_gbps, scattered};

const DEPTH: usize = 32;
const TRANSFER_BYTES: usize = 2 * BATCH_BYTES;

/// The stream is watched for this long after the fault has been found.
const RECOVERY_SECONDS: f64 = 3.0;

#[derive(Clone, Copy)]
pub enum Fault {
    Fail,
    Silent,
}

#[derive(Clone, Copy)]
pub enum Side {
    Initiator,
    Target,
}

pub fn run(fault: Fault, side: Side) -> Result<Value> {
    // The engine finds the fault after soft-efa's time-out, or after its own default for a silent
    // NIC.
    let (variable, seconds_to_find) = match fault {
        Fault::Fail => ("SOFT_EFA_FAIL", 0.1),
        Fault::Silent => ("SOFT_EFA_SILENT", 1.0),
    };
    let gbps = pace_gbps()?;
    // soft-efa starts a fault after a number of operations. This many take a second at line rate.
    let healthy_writes = (gbps * 1e9 / 8.0) as usize / PAGE_BYTES;
    let fault_spec = format!("2:{healthy_writes}");
    let (ours, theirs) = match side {
        Side::Initiator => (fault_spec.as_str(), ""),
        Side::Target => ("", fault_spec.as_str()),
    };
    emulate(&[("SOFT_EFA_GBPS", &gbps.to_string()), (variable, ours)])?;
    let local = BenchEngine::start()?;
    let partner = Process::spawn(&[(variable, theirs)])?.connect(&local)?;

    let (queue, layout) = (Queue::new()?, Layout::from(scattered(TRANSFER_BYTES)));
    let launch = || {
        let write = partner.peer.write(&local.regions[0], &partner.region, layout.clone());
        write.submit()?.notify(&queue, 0)
    };
    // The NICs share the load evenly, so the fault comes with this transfer. The last few before it
    // may be held up by it, so the count stops short of them.
    let healthy_transfers =
        (NICS * healthy_writes * PAGE_BYTES / TRANSFER_BYTES).saturating_sub(DEPTH);
    let (started, mut ends) = (Instant::now(), Vec::<f64>::new());
    (0..DEPTH).try_for_each(|_| launch())?;
    let (died_at, watch_until) = loop {
        let Some(Event::Transfer { result, .. }) = queue.wait_timeout(Duration::from_secs(10))?
        else {
            return Err("no transfer has ended for 10 s".into());
        };
        result?;
        let now = started.elapsed().as_secs_f64();
        ends.push(now);
        if let Some(&died_at) = ends.get(healthy_transfers)
            && now > died_at + seconds_to_find + RECOVERY_SECONDS
        {
            break (died_at, now);
        }
        launch()?;
    };

    let gbps_during = |span: Range<f64>| {
        let transfers = ends.iter().filter(|&end| span.contains(end)).count();
        (transfers * TRANSFER_BYTES * 8) as f64 / (span.end - span.start) / 1e9
    };
    let found_at = died_at + seconds_to_find;
    let longest_pause = ends.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
    Ok(json!({
        "pace_gbps": gbps,
        "before_gbps": gbps_during(0.2 * died_at..0.9 * died_at),
        "within_a_second_gbps": gbps_during(found_at + 0.5..found_at + 1.0),
        "later_gbps": gbps_during(found_at + 1.0..watch_until),
        "longest_pause_ms": 1e3 * longest_pause,
    }))
}
