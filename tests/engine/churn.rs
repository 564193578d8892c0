//! Many peers at once, and many more over time: what an engine holds must level off.

use fanrail::ErrorKind::*;
use fanrail::limits::{LOST_PEERS, MESSAGE_BYTES, MESSAGE_OVERHEAD_BYTES, PEERS, UNREAD_BYTES};
use fanrail::{Device, Engine, Peer, PeerState, Region};

use crate::harness::gauges::{Holdings, holdings};
use crate::harness::*;

/// Each takes three of its NIC's 256 queue pairs.
const ENGINES_PER_PROCESS: usize = 50;

/// Engines that start and connect at the same time.
const AT_ONCE: usize = 10;

/// A process full of engines, each of which is a peer of the hub.
type Crowd = Process<Vec<(Engine, Peer, Region)>>;

fn crowd(setup: &Setup, hub: &str, count: usize) -> Crowd {
    let crowd: Crowd = setup.rails(1).with("FANRAIL_PIN", 0).process("crowd").enter(Vec::new);
    for joined in (0..count).step_by(AT_ONCE) {
        crowd.with((hub.to_owned(), AT_ONCE.min(count - joined)), |members, (hub, count)| {
            let join = || {
                let engine = Engine::builder().build().unwrap();
                let (hub, memory) =
                    (engine.connect(&hub).unwrap(), engine.alloc(Device::Host, PAGE));
                (engine, hub, memory.unwrap())
            };
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..count).map(|_| scope.spawn(join)).collect();
                members.extend(threads.into_iter().map(|thread| thread.join().unwrap()));
            });
        });
    }
    work(&crowd);
    crowd
}

fn work(crowd: &Crowd) {
    crowd.run(|members| {
        let write = |(_, hub, memory): &(_, Peer, Region)| {
            let layout = fanrail::Layout::range(0, 0, PAGE);
            hub.write(memory, &hub.region("pages").unwrap(), layout).submit().unwrap()
        };
        for transfer in members.iter().map(write).collect::<Vec<_>>() {
            transfer.wait().unwrap();
        }
    });
}

fn settle(hub: &Node, peers: usize) -> Holdings {
    hub.with(peers, |host, peers| {
        eventually("the dead are forgotten", || host.engine.peers().len() == peers);
        for ticket in host.tickets.drain(..) {
            // On tcp, a later engine can get a dead one's port.
            fails_as_one_of(ticket.wait(), &[PeerLost, PeerRestarted]);
        }
        holdings()
    })
}

on!(holdings_level_off_as_peers_join_and_die: tcp, newer_tcp, efa_direct, efa);
fn holdings_level_off_as_peers_join_and_die(setup: &Setup) {
    const STAGES: usize = 4;
    let full = size_from("FANRAIL_TEST_CHURN");
    // Hundreds of engines would take over 10 GiB on the `efa` fabric, or on libfabric 2.6's tcp.
    let is_heavy =
        !setup.get("FANRAIL_LIBFABRIC").is_empty() && setup.get("FANRAIL_FABRIC") != "efa-direct";
    let (live, joining) = match (full, is_heavy) {
        (Some(joining), false) => (300, joining),
        (Some(joining), true) => (20, joining / 10),
        (None, false) => (10, 48),
        (None, true) => (2, 16),
    };
    let setup = setup.with("FANRAIL_PEER_TIMEOUT", "1h").with("FANRAIL_GRACE", "100ms");
    // By default glibc comes to keep large freed blocks, so resident memory creeps up to the most that
    // was ever allocated. With a fixed threshold it shows what the hub holds now.
    let hub = setup
        .with("MALLOC_MMAP_THRESHOLD_", 128 << 10)
        .with("FANRAIL_PEER_TIMEOUT", if full.is_some() { "10s" } else { "1500ms" })
        .with("FANRAIL_FORGET_AFTER", "1ms")
        .node("hub");
    let address = hub.address();
    let sizes = |total: usize| {
        (0..total).step_by(ENGINES_PER_PROCESS).map(move |at| (total - at).min(ENGINES_PER_PROCESS))
    };
    let alone = settle(&hub, 0);
    let residents: Vec<_> = sizes(live).map(|count| crowd(&setup, &address, count)).collect();

    let run_stage = |stage: usize| {
        for (index, count) in sizes(joining / STAGES).enumerate() {
            let visitors = crowd(&setup, &address, count);
            hub.with(count, |host, count| {
                let newest = host.engine.peers().into_iter().rev().take(count);
                host.tickets.extend(newest.map(|peer| peer.ticket().unwrap()));
            });
            // Most die without a word, and the rest say goodbye.
            if (stage + index) % 3 != 1 {
                visitors.kill();
            }
        }
        residents.iter().for_each(work);
        settle(&hub, live)
    };
    let heap_limit_kib = |earlier: Holdings| earlier.heap_kib + earlier.heap_kib / 4;
    let mut stages = vec![settle(&hub, live)];
    stages.extend((0..STAGES).map(run_stage));
    // Removals leave tombstones in a hash table, which can make it double once, at any stage. A leak
    // goes on growing, and so also fails over the second half of a run that is twice as long.
    if stages[STAGES].heap_kib > heap_limit_kib(stages[STAGES / 2]) {
        stages.extend((STAGES..2 * STAGES).map(run_stage));
    }
    let joined = joining * (stages.len() - 1) / STAGES;
    if full.is_some() {
        let test = std::thread::current().name().unwrap().to_owned();
        say(&format!("{test}: alone {alone:?}; with {live} live, over {joined}: {stages:?}"));
    }
    let half = stages[stages.len() / 2];
    // On tcp a peer has a connection each way for control and for data. After a rotation, the first
    // domain also keeps a descriptor.
    // On EFA a peer has none, but each of the two NICs can have two generations of spare endpoints.
    // The second comes after some rotations, so at any stage. Over soft-efa each endpoint has four
    // descriptors and under 700 KiB, or seven and 11 MiB on the `efa` fabric.
    let (sockets, next_generation_kib) = match setup.get("FANRAIL_FABRIC") {
        "efa-direct" => (2 * 2 * 17 * 4, 2 * 17 * 700),
        "efa" => (2 * 2 * 5 * 7, 2 * 5 * (11 << 10)),
        _ => (4 * live + 1, 0),
    };
    // The tcp provider of the system's libfabric may be that of 1.17, which leaks for each connection.
    let leak_kib = if setup.get("FANRAIL_LIBFABRIC").is_empty() { 5 * joined / 2 } else { 0 };
    // A rotation that is under way, or a generation that waits for one, holds more for a while.
    eventually(&format!("the holdings are back between {alone:?} and {stages:?}"), || {
        let now = hub.run(|_| holdings());
        now.threads == alone.threads
            && now.descriptors <= alone.descriptors + sockets
            && now.heap_kib <= heap_limit_kib(half)
            && now.resident_kib
                <= half.resident_kib + half.resident_kib / 4 + leak_kib + next_generation_kib
    });
}

#[test]
#[ignore = "takes minutes"]
fn peers_are_limited_and_only_present_ones_count() {
    let Some(setup) = Setup::efa_direct() else { return };
    let setup = setup.rails(1).with("FANRAIL_PEER_TIMEOUT", "10h").with("FANRAIL_GRACE", "10ms");
    let (hub, latecomer) = (setup.node("hub"), setup.node("latecomer"));
    // Until its timeout, a dead peer counts as present.
    (0..PEERS / 64).for_each(|_| crowd(&setup, &hub.address(), 64).kill());
    latecomer.with(hub.address(), |host, hub| fails(host.engine.connect(hub), Refused, &["4096"]));
    hub.with(latecomer.address(), |host, latecomer| {
        fails(host.engine.connect(latecomer), LimitExceeded, &["4096"]);
        host.engine.peers()[0].remove().unwrap();
    });
    latecomer.connect(&hub);
    latecomer.round_trip(&hub, 0);
}

#[test]
#[ignore = "takes half a minute"]
fn lost_peers_are_limited() {
    let Some(setup) = Setup::efa_direct() else { return };
    let hub =
        setup.with("FANRAIL_PEER_TIMEOUT", "5s").with("FANRAIL_FORGET_AFTER", "1h").node("hub");
    (0..=LOST_PEERS / 64).for_each(|_| crowd(&setup, &hub.address(), 64).kill());
    hub.run(|host| {
        let is_lost = |peer: &Peer| peer.state() == PeerState::Lost;
        eventually("all are lost", || host.engine.peers().iter().all(is_lost));
        eventually("the excess is forgotten", || host.engine.peers().len() == LOST_PEERS);
    });
}

#[test]
#[ignore = "takes minutes, and over 1 GiB"]
fn unread_messages_of_gone_peers_are_limited() {
    let setup = Setup::tcp().unwrap().with("FANRAIL_GRACE", "40s");
    let (hub, sender) = (setup.node("hub"), setup.node("sender"));
    for _ in 0..=UNREAD_BYTES / MESSAGE_BYTES / 4 {
        sender.connect(&hub);
        sender.run(|host| {
            let message = vec![0; MESSAGE_BYTES - MESSAGE_OVERHEAD_BYTES];
            (0..4).for_each(|_| host.peer("hub").send(&message).unwrap());
            host.peer("hub").remove().unwrap();
        });
        hub.run(|host| host.await_state("sender", PeerState::Gone));
    }
    sender.with(hub.address(), |host, hub| fails(host.engine.connect(hub), Refused, &["reading"]));
    hub.run(|host| while host.engine.recv_timeout(ms(0)).unwrap().is_some() {});
    sender.connect(&hub);
}
