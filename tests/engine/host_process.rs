//! Dropping the engine, exiting without dropping it, and forking, all in mid-transfer.

use fanrail::ErrorKind::*;
use fanrail::{Access, Device, Engine, PeerState};

use crate::harness::gauges::holdings;
use crate::harness::*;

on_every_fabric!(
    closing_ends_everything_and_leaves_handles_safe,
    closing_does_not_wait_for_a_frozen_peer,
    exiting_without_closing_is_prompt_and_tells_the_peers,
    a_fork_harms_neither_parent_nor_child,
    engines_come_and_go_without_leaving_anything,
);

fn flood_both_ways(owner: &Node, sender: &Node) {
    sender.flood(owner, 0, owner.grant(sender));
    owner.flood(sender, 1, sender.grant(owner));
}

fn close_and_reuse(host: &mut Host) {
    host.engine.close();
    fill(&host.memory, 0, CANARY);
    fails(host.transfers[0].poll().expect("the transfer has ended"), Closed, &[]);
    fails(host.tickets[0].poll().expect("the ticket has ended"), Closed, &[]);
}

fn hear_of_the_end(host: &mut Host) {
    fails_as_one_of(host.outcome(), &[PeerLost, Revoked]);
    fails(host.ticket_outcome(), PeerLost, &["owner"]);
}

fn closing_ends_everything_and_leaves_handles_safe(setup: &Setup) {
    let (owner, sender) = setup.with("FANRAIL_PEER_TIMEOUT", "8s").pair();
    flood_both_ways(&owner, &sender);
    owner.run(close_and_reuse);
    owner.run(|host| {
        let peer = host.peer("sender");
        assert_eq!((peer.state(), host.engine.peers()), (PeerState::Gone, vec![]));
        fails(host.write("sender", 0).submit(), Closed, &[]);
        fails(peer.send(b""), Closed, &[]);
        fails(peer.ticket(), Closed, &[]);
        fails(peer.region("echo"), Closed, &[]);
        fails(host.engine.connect(peer.address()), Closed, &[]);
        fails(host.engine.alloc(Device::Host, PAGE), Closed, &[]);
        fails(host.engine.recv_timeout(PATIENCE), Closed, &[]);
        host.memory.withdraw().unwrap();
        fails(host.memory.publish("pages", Access::Read), Closed, &[]);
        peer.remove().unwrap();
    });
    sender.run(hear_of_the_end);
    owner.check_canary(0);
}

fn closing_does_not_wait_for_a_frozen_peer(setup: &Setup) {
    let setup = setup.with("FANRAIL_PEER_TIMEOUT", "2s").with("FANRAIL_GRACE", "100ms");
    let (owner, sender) = setup.with("SOFT_EFA_RDMA_QKEY", 0).pair();
    flood_both_ways(&owner, &sender);
    sender.freeze();
    owner.run(close_and_reuse);
    // A successor in the same process may get the same queue-pair numbers and ports.
    owner.run(|host| {
        let successor = Engine::builder().build().unwrap();
        // SAFETY: the region closes before `memory` does.
        let region = unsafe { successor.register(host.memory.as_ptr(), SLOT_BYTES) }.unwrap();
        region.publish("pages", Access::Write).unwrap();
        host.regions.push(region);
        host.engine = successor;
    });
    sender.thaw();
    sender.run(hear_of_the_end);
    owner.check_canary(0);
    owner.run(|host| host.regions.clear());
}

fn exiting_without_closing_is_prompt_and_tells_the_peers(setup: &Setup) {
    let setup = setup.with("FANRAIL_PEER_TIMEOUT", "8s");
    let sender = setup.node("sender");
    for _ in 0..size_from("FANRAIL_TEST_SOAK").map_or(3, |_| 50) {
        let owner = setup.node("owner");
        sender.connect(&owner);
        flood_both_ways(&owner, &sender);
        owner.begin::<(), ()>((), |_, ()| {
            // Another thread opens and closes libfabric's objects for as long as the process lasts.
            let second = Engine::builder().build().unwrap();
            std::thread::spawn(move || {
                let mut kept: Vec<_> = (0..100).map(|_| second.alloc(Device::Host, PAGE)).collect();
                loop {
                    kept.pop();
                    drop(second.alloc(Device::Host, PAGE));
                }
            });
            std::thread::sleep(ms(fastrand::u64(..20)));
            std::process::exit(42)
        });
        assert_eq!(owner.status().code(), Some(42));
        sender.run(hear_of_the_end);
    }
}

fn use_inherited_handles(host: &mut Host) {
    let peer = host.peer("sender");
    fails(host.write("sender", 2).submit(), Forked, &["parent"]);
    fails(host.transfers[0].cancel().wait(), Forked, &[]);
    fails(host.tickets[0].revoke().wait(), Forked, &[]);
    fails(host.transfers[0].notify(&host.queue, 0), Forked, &[]);
    fails(host.queue.poll(), Forked, &[]);
    fails(peer.send(b""), Forked, &[]);
    fails(peer.recv_timeout(PATIENCE), Forked, &[]);
    fails(peer.region("echo"), Forked, &[]);
    fails(peer.ticket(), Forked, &[]);
    fails(peer.remove(), Forked, &[]);
    fails(fanrail::Group::new("step", [peer.clone()]), Forked, &[]);
    fails(host.engine.connect(peer.address()), Forked, &[]);
    fails(host.engine.alloc(Device::Host, PAGE), Forked, &[]);
    fails(host.memory.withdraw(), Forked, &[]);
    fails(host.memory.copy_in(0, b"x"), Forked, &[]);
}

fn a_fork_harms_neither_parent_nor_child(setup: &Setup) {
    use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid};
    let owner = setup.with("FANRAIL_LISTEN", setup.any_port()).node("owner");
    let sender = setup.node("sender");
    sender.connect(&owner);
    flood_both_ways(&owner, &sender);
    for drops_handles in [true, false, true, false] {
        owner.with(drops_handles, |host, drops_handles| {
            // SAFETY: the child uses only the engine, which allows it, and the allocator, which
            // glibc makes safe. It never returns, so it may take `host` for its own.
            let child = unsafe {
                Pid::from_raw(libc::fork()).unwrap_or_else(|| {
                    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
                    use_inherited_handles(host);
                    if drops_handles {
                        drop(std::ptr::read(host));
                    }
                    std::process::exit(7)
                })
            };
            let exit = found("it exits", || waitpid(Some(child), WaitOptions::NOHANG).unwrap());
            assert_eq!(exit.1.exit_status(), Some(7), "{exit:?}");
            assert!(std::process::Command::new("true").status().unwrap().success());
            assert!(host.transfers[0].poll().is_none() && host.tickets[0].poll().is_none());
        });
    }
    sender.run(|host| fails(host.transfers[0].cancel().wait(), Cancelled, &[]));
    owner.run(|host| fails(host.transfers[0].cancel().wait(), Cancelled, &[]));
    owner.round_trip(&sender, 2);
    sender.round_trip(&owner, 3);
    setup.node("latecomer").with(owner.port(), |host, it| drop(host.engine.connect(it).unwrap()));
}

fn engines_come_and_go_without_leaving_anything(setup: &Setup) {
    let owner = setup.node("owner");
    setup.rails(1).process("sender").with(
        (owner.address(), setup.any_port()),
        |(), (address, port)| {
            let live_once = || {
                let engine = Engine::builder().listen(&port).build().unwrap();
                let (peer, queue) =
                    (engine.connect(&address).unwrap(), fanrail::Queue::new().unwrap());
                engine.watch_peers(&queue).unwrap();
                let memory = engine.alloc(Device::Host, SLOT_BYTES).unwrap();
                let write = peer.write(&memory, &peer.region("pages").unwrap(), slot(0));
                write.submit().unwrap().wait().unwrap();
                engine.connect(engine.address()).unwrap().send(b"never read").unwrap();
                drop(engine);
            };
            live_once();
            let before = holdings();
            (0..4).for_each(|_| live_once());
            // A thread that has been joined may stay listed for a moment.
            eventually("the threads are gone", || holdings().threads <= before.threads);
            let after = holdings();
            let is_level =
                after.descriptors == before.descriptors && after.heap_kib <= before.heap_kib + 8;
            assert!(is_level, "{before:?}, then {after:?}");
        },
    );
}

on!(the_hosts_signal_handlers_are_left_alone: tcp, efa_direct);
fn the_hosts_signal_handlers_are_left_alone(setup: &Setup) {
    setup.process("process").run(|()| {
        // glibc takes two real-time signals when the first thread starts.
        let caught = || {
            let mask = gauges::status_field("/proc/self/status", "SigCgt");
            u64::from_str_radix(&mask, 16).unwrap() % (1 << 31)
        };
        let before = caught();
        let _engine = Engine::builder().build().unwrap();
        assert_eq!(caught(), before);
    });
}
