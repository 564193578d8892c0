//! One request at a time, from its submit until the owner of the memory knows.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fanrail::{Engine, Layout, Pages, Path, Peer, RemoteRegion, Ticket};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::partner::{Partner, Process};
use crate::setup::{BenchEngine, NICS, emulate, monotonic, pace_gbps, percentile_us};

const LATENCY_US: &str = "8";
const QUIET: Duration = Duration::from_millis(2);
const TIMEOUT: Duration = Duration::from_secs(10);

/// The first few rounds are left out.
fn median_us(rounds: usize, mut round: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let warm_up = rounds.div_ceil(10);
    let mut times = (0..warm_up + rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(percentile_us(&mut times[warm_up..], 50))
}

/// A second engine in this process, connected to an owner.
struct Writer<'a> {
    to_owner: Peer,
    from_owner: Peer,
    remote: RemoteRegion,
    local: &'a BenchEngine,
}

impl<'a> Writer<'a> {
    fn connect(local: &'a BenchEngine, owner: &BenchEngine) -> Result<Self> {
        let to_owner = local.engine.connect(owner.engine.address())?;
        let from_owner = owner.engine.connect(local.engine.address())?;
        Ok(Self { remote: to_owner.region("0")?, to_owner, from_owner, local })
    }

    /// Times a ticketed write. `pause` runs between the making of the ticket and the submit.
    fn hand_over(&self, layout: &Layout, path: Option<Path>, pause: impl Fn()) -> Result<Duration> {
        let ticket = self.from_owner.ticket()?;
        pause();
        let started = Instant::now();
        let write = self.to_owner.write(&self.local.regions[0], &self.remote, layout.clone());
        let write = write.ticket(ticket.id());
        let transfer = path.into_iter().fold(write, |write, path| write.path(path)).submit()?;
        poll(&ticket)?;
        let elapsed = started.elapsed();
        Ok(transfer.wait().map(|_| elapsed)?)
    }
}

/// Waits without sleeping, as the raw loop does.
fn poll(ticket: &Ticket) -> Result<()> {
    loop {
        match ticket.poll() {
            Some(outcome) => return Ok(outcome.map(drop)?),
            None => thread::yield_now(),
        }
    }
}

/// Counts one-way trips, with a latency that dwarfs everything else.
pub fn trips() -> Result<Value> {
    const ONE_WAY: Duration = Duration::from_millis(10);
    emulate(&[("SOFT_EFA_LATENCY_US", &ONE_WAY.as_micros().to_string()), ("SOFT_EFA_GBPS", "0")])?;
    let (local, owner, other) =
        (BenchEngine::start()?, BenchEngine::start()?, BenchEngine::start()?);
    let trips = |writer: &Writer, bytes: u32, path| {
        let (from, to): (Vec<_>, Vec<_>) = (0..bytes / 256).map(|page| (page, 2 * page)).unzip();
        // In a server, the ticket travels while the prompt is computed.
        writer.hand_over(&Pages::new(256, from, to).into(), path, || sleep(6 * ONE_WAY))
    };
    let (writer, packed) = (Writer::connect(&local, &owner)?, Some(Path::Packed));
    let one_way_us = ONE_WAY.as_micros() as f64;
    let first_us = median_us(3, || {
        // A write to another owner makes the newcomer's ring, which a running engine has.
        let newcomer = BenchEngine::start()?;
        trips(&Writer::connect(&newcomer, &other)?, 256 << 10, packed)?;
        trips(&Writer::connect(&newcomer, &owner)?, 256 << 10, packed)
    })?;
    Ok(json!({
        "packed_first": first_us / one_way_us,
        "packed": median_us(3, || trips(&writer, 256 << 10, packed))? / one_way_us,
        "small": median_us(3, || trips(&writer, 2 << 10, None))? / one_way_us,
    }))
}

pub fn arrival() -> Result<Value> {
    emulate(&[("SOFT_EFA_LATENCY_US", LATENCY_US)])?;
    let (local, owner) = (BenchEngine::start()?, BenchEngine::start()?);
    let (writer, layout) = (Writer::connect(&local, &owner)?, Layout::range(0, 0, 4096));
    // Long enough for the ticket to arrive, and too short for a worker to fall asleep.
    let briefly = || {
        let started = Instant::now();
        while started.elapsed() < Duration::from_micros(100) {}
    };
    Ok(json!({
        "busy_us": median_us(1000, || writer.hand_over(&layout, None, briefly))?,
        "quiet_us": median_us(100, || writer.hand_over(&layout, None, || sleep(QUIET)))?,
    }))
}

/// A message and its answer, in turns with a byte and its answer on a socket.
pub fn messages(provider: &str) -> Result<Value> {
    emulate(&[("SOFT_EFA_GBPS", "0"), ("FANRAIL_BIND", "127.0.0.1")])?;
    let start = || Engine::builder().provider(provider).gpus([]).build();
    let (ours, theirs) = (start()?, start()?);
    let (peer, echo) = (ours.connect(theirs.address())?, theirs.connect(ours.address())?);
    thread::spawn(move || {
        while let Ok(Some(message)) = echo.recv_timeout(TIMEOUT) {
            let _ = echo.send(&message.bytes);
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut client, mut server) =
        (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    thread::spawn(move || while server.read_exact(&mut [0]).and(server.write_all(b"x")).is_ok() {});

    let mut figures = Map::new();
    for (gap_us, rounds) in [(300, 200), (2_000, 60), (20_000, 20)] {
        let after_gap = |exchange: &mut dyn FnMut() -> Result<()>| {
            median_us(rounds, || {
                sleep(Duration::from_micros(gap_us));
                let started = Instant::now();
                exchange().map(|()| started.elapsed())
            })
        };
        let socket =
            after_gap(&mut || Ok(client.write_all(b"x").and(client.read_exact(&mut [0]))?))?;
        let message = after_gap(&mut || {
            peer.send(b"x")?;
            Ok(peer.recv_timeout(TIMEOUT)?.map(drop).ok_or("no answer came")?)
        })?;
        figures.insert(format!("socket_{gap_us}"), json!(socket));
        figures.insert(format!("message_{gap_us}"), json!(message));
    }
    Ok(figures.into())
}

/// Keeps this thread to some of `cpus`, and so the threads and processes that it starts.
fn confine(cpus: &[usize], share: Range<usize>) -> Result<()> {
    let mut set = CpuSet::new();
    share.for_each(|nth| set.set(cpus[nth % cpus.len()]));
    Ok(sched_setaffinity(None, &set)?)
}

/// A ticketed write to each of 63 processes, until the last of them knows.
///
/// Real peers have a machine each, while these take 16 cores from one another. With `isolates`, the
/// two that are written to last have cores of their own, and only those two are timed.
pub fn scatter(isolates: bool) -> Result<Value> {
    const PEERS: usize = 63;
    const BYTES: usize = 256 << 10;
    let gbps = pace_gbps()?;
    emulate(&[
        ("SOFT_EFA_GBPS", &gbps.to_string()),
        ("SOFT_EFA_LATENCY_US", LATENCY_US),
        // Otherwise the writer's thread would copy the payloads, which carry immediate data.
        ("SOFT_EFA_MESSAGE_KIB", "8"),
    ])?;
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let confine = |share| if isolates { confine(&cpus, share) } else { Ok(()) };
    confine(0..4)?;
    let local = BenchEngine::start()?;
    let start = |nth| {
        let own_cores = [4..7, 7..10].into_iter().nth(PEERS - 1 - nth).filter(|_| isolates);
        let pin = if own_cores.is_some() { "1" } else { "0" };
        confine(own_cores.unwrap_or(10..16))?;
        Process::spawn(&[("FANRAIL_PIN", pin)])
    };
    let processes = (0..PEERS).map(start).collect::<Result<Vec<_>>>()?;
    confine(0..4)?;
    let partners =
        processes.into_iter().map(|it| it.connect(&local)).collect::<Result<Vec<_>>>()?;

    let layout = Layout::range(0, 0, BYTES);
    let scatter_us = median_us(20, || {
        let tickets = partners.iter().map(Partner::ask_for_ticket).collect::<Result<Vec<_>>>()?;
        sleep(QUIET);
        let started = monotonic();
        for (partner, ticket) in partners.iter().zip(tickets) {
            let write = partner.peer.write(&local.regions[0], &partner.region, layout.clone());
            write.ticket(ticket).submit()?;
        }
        // Asking for the times would take CPU from the partners that are still waiting.
        sleep(5 * QUIET);
        let arrivals = partners.iter().map(Partner::time_of_arrival).collect::<Result<Vec<_>>>()?;
        let timed = &arrivals[if isolates { PEERS - 2 } else { 0 }..];
        Ok(timed.iter().copied().fold(started, Duration::max) - started)
    })?;
    let wire_us =
        (PEERS * BYTES * 8) as f64 / (NICS as f64 * gbps * 1e3) + LATENCY_US.parse::<f64>()?;
    Ok(json!({ "scatter_us": scatter_us, "wire_us": wire_us }))
}
