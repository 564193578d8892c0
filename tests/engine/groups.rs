//! Scattering to several peers, and the barrier after it.

use fanrail::ErrorKind::*;
use fanrail::{Counter, Device, Group, Layout};

use fanrail::limits::BARRIERS;

use crate::harness::*;

const NAMES: [&str; 3] = ["a", "b", "c"];

fn members(setup: &Setup) -> [Node; 3] {
    let nodes = NAMES.map(|name| setup.node(name));
    (0..3).for_each(|at| nodes[at].connect(&nodes[(at + 1) % 3]));
    nodes
}

fn group_of(host: &Host, names: &[&str]) -> Group {
    Group::new("step", names.iter().map(|name| host.peer(name).clone())).unwrap()
}

on!(after_a_barrier_every_slice_has_arrived: tcp, efa_direct, efa, packed, local);
fn after_a_barrier_every_slice_has_arrived(setup: &Setup) {
    let nodes = members(setup);
    for (me, node) in nodes.iter().enumerate() {
        node.begin(me, |host, me| {
            let others = [(me + 1) % 3, (me + 2) % 3];
            let group = group_of(host, &others.map(|at| NAMES[at]));
            let meet =
                || group.barrier(PATIENCE).unwrap().wait().into_iter().for_each(Result::unwrap);
            let (at, seed) = (|from, to| 3 * from + to, |round, from| seed_of((round, from)));
            for round in 0..5 {
                others.iter().for_each(|&to| fill(&host.memory, at(me, to), seed(round, me)));
                group.scatter(others.map(|to| host.write(NAMES[to], at(me, to))));
                meet();
                others
                    .iter()
                    .for_each(|&from| check(&host.memory, at(from, me), seed(round, from)));
                // Nobody may write the next round over what is still being checked.
                meet();
            }
        });
    }
    nodes.iter().for_each(Node::answer::<()>);
}

on_every_fabric!(
    a_dead_member_fails_only_its_own_result,
    a_failed_slice_fails_the_barrier_on_both_sides
);

fn a_dead_member_fails_only_its_own_result(setup: &Setup) {
    let [a, b, c] = members(&setup.with("FANRAIL_GRACE", "100ms"));
    c.kill();
    b.begin((), |host, ()| {
        group_of(host, &["a"]).barrier(PATIENCE).unwrap().wait()[0].clone().unwrap()
    });
    a.run(|host| {
        let group = group_of(host, &["b", "c"]);
        group.scatter([host.write("b", 0), host.write("c", 0)]);
        let barrier = group.barrier(PATIENCE).unwrap();
        host.peer("c").remove().unwrap();
        let [with_b, with_c] = barrier.wait().try_into().unwrap();
        with_b.unwrap();
        fails(with_c, PeerLost, &["c"]);
    });
    b.answer::<()>();
    b.run(|host| check(&host.memory, 0, seed_of("a")));
}

fn a_failed_slice_fails_the_barrier_on_both_sides(setup: &Setup) {
    let (owner, sender) = setup.pair();
    let outcome = |host: &mut Host, ()| {
        let results = group_of(host, &["sender"]).barrier(PATIENCE).unwrap().wait();
        fails(results[0].clone(), TimedOut, &["sender"]);
    };
    owner.begin((), outcome);
    sender.run(|host| {
        let group = group_of(host, &["owner"]);
        group.scatter([host.endless("owner", 0).deadline(ms(20))]);
        fails(group.barrier(PATIENCE).unwrap().wait().remove(0), TimedOut, &[]);
        // The owner never comes to a second one.
        fails(group.barrier(ms(20)).unwrap().wait().remove(0), TimedOut, &["owner"]);
    });
    owner.answer::<()>();
}

on!(barriers_that_a_peer_has_yet_to_reach_are_limited: tcp);
fn barriers_that_a_peer_has_yet_to_reach_are_limited(setup: &Setup) {
    let (owner, sender) = setup.pair();
    sender.run(|host| {
        let group = group_of(host, &["owner"]);
        let meet = || group.barrier(10 * PATIENCE);
        let waiting: Vec<_> = (0..BARRIERS).map(|_| meet().unwrap()).collect();
        (0..3).for_each(|_| fails(meet(), QueueFull, &["owner", "4096"]));
        assert!(waiting.iter().all(|barrier| barrier.poll().is_none()));
    });
    owner.run(|host| {
        let group = group_of(host, &["sender"]);
        let barriers: Vec<_> = (0..BARRIERS).map(|_| group.barrier(PATIENCE).unwrap()).collect();
        barriers.iter().for_each(|barrier| barrier.wait().remove(0).unwrap());
    });
    // The refused calls took no round, so the two sides are still in step.
    owner.begin((), |host, ()| {
        group_of(host, &["sender"]).barrier(PATIENCE).unwrap().wait()[0].is_ok()
    });
    sender.run(|host| {
        let group = group_of(host, &["owner"]);
        found("there is room", || group.barrier(PATIENCE).ok()).wait().remove(0).unwrap();
    });
    assert!(owner.answer::<bool>());
}

/// Writes this many bytes to each member at once, and returns the bytes and the operations of each NIC.
fn scatter_over_nics(host: &Host, bytes: usize) -> Vec<(u64, u64)> {
    let totals = || crate::metrics::snapshot(&host.engine).nics.into_iter().map(|nic| nic.traffic);
    let (before, counter) = (totals(), Counter::new(Device::Host).unwrap());
    let write = |name| host.write_by(name, Layout::range(0, 0, bytes));
    let writes = NAMES.map(|it| write(it).layer_by_layer(&counter, 0, 1).submit().unwrap());
    // The worker has admitted them all once it has answered.
    let _ = totals();
    counter.advance_now();
    writes.iter().for_each(|write| _ = write.wait().unwrap());
    let each = totals().zip(before);
    each.map(|(it, before)| {
        (it.written_bytes - before.written_bytes, it.operations - before.operations)
    })
    .collect()
}

on!(a_scatter_fills_every_nic_with_few_operations: efa_direct);
fn a_scatter_fills_every_nic_with_few_operations(setup: &Setup) {
    // The latency keeps the first write in flight until the last has been posted.
    let setup = setup.rails(3).with("FANRAIL_WORKERS", 1).with("SOFT_EFA_LATENCY_US", 20_000);
    let (sender, owners) = (setup.node("sender"), NAMES.map(|name| setup.node(name)));
    owners.iter().for_each(|owner| sender.connect(owner));
    sender.run(|host| {
        // By the end of this one, every route has answered its probe.
        scatter_over_nics(host, 4096);
        assert_eq!(scatter_over_nics(host, 4096), [(4096, 1); 3]);

        // Alone, each write would be cut in three. The last one to be posted still is.
        let operations: u64 = scatter_over_nics(host, 384 << 10).iter().map(|it| it.1).sum();
        assert!(operations < 9, "{operations}");
    });
}
