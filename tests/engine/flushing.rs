//! The flush of GPUDirect writes. It takes a GPU, and a `build/libfabric` that has CUDA support.

use fanrail::ErrorKind::*;
use fanrail::{Access, Device, Group, Path};

use crate::harness::*;

on!(every_arrival_is_flushed_before_it_is_seen: efa_direct, efa);
fn every_arrival_is_flushed_before_it_is_seen(setup: &Setup) {
    if fanrail::gpu_count() == 0 {
        return say("skipped: flushing needs a GPU");
    }
    let flushed = setup.with("FANRAIL_GPUS", 0).with("FANRAIL_FLUSH", "on");
    let owner = flushed.with("FANRAIL_TEST_LOG", "trace").node("owner");
    let sender = setup.node("sender");
    sender.connect(&owner);

    // The ticket is older than the engine's first GPU memory.
    let ticket = owner.grant(&sender).unwrap();
    let has_gpudirect = owner.run(|host| {
        host.round_trip("sender", 1);
        assert_eq!(flushes(), 0);
        let pages = match host.engine.alloc(Device::Cuda(0), SLOTS * SLOT_BYTES) {
            Err(why) if why.to_string().contains("CUDA support") => return false,
            pages => pages.unwrap(),
        };
        pages.publish("gpu", Access::Write).unwrap();
        host.regions.push(pages);
        assert_eq!(flushes(), 1, "registering tries one");
        true
    });
    if !has_gpudirect {
        return say("skipped: flushing needs a libfabric with CUDA support");
    }

    sender.with(ticket, |host, ticket| {
        let (peer, pages) = (host.peer("owner"), host.peer("owner").region("gpu").unwrap());
        peer.write(&host.memory, &pages, slot(0)).ticket(ticket).submit().unwrap().wait().unwrap();
    });
    owner.run(|host| {
        host.ticket_outcome().unwrap();
        assert_eq!(flushes(), 2);
        let (gpu, (peer, pages)) = (&host.regions[0], &host.links["sender"]);
        check(gpu, 0, seed_of("sender"));

        peer.read(gpu, pages, slot(2)).submit().unwrap().wait().unwrap();
        assert_eq!(flushes(), 3);
        check(gpu, 2, seed_of("sender"));

        fails(peer.ticket().unwrap().revoke().wait(), Revoked, &[]);
        assert_eq!(flushes(), 4);

        let barrier = Group::new("step", [peer.clone()]).unwrap().barrier(ms(20)).unwrap();
        fails(barrier.wait().remove(0), TimedOut, &[]);
        assert_eq!(flushes(), 5);
    });

    // These transfers have one chunk each.
    let ticket = owner.grant(&sender).unwrap();
    sender.with(ticket, |host, ticket| {
        let (peer, pages) = (host.peer("owner"), host.peer("owner").region("gpu").unwrap());
        peer.write(&host.memory, &pages, slot(4))
            .ticket(ticket)
            .path(Path::Packed)
            .submit()
            .unwrap()
            .wait()
            .unwrap();
    });
    owner.run(|host| {
        host.ticket_outcome().unwrap();
        let (gpu, (peer, pages)) = (&host.regions[0], &host.links["sender"]);
        assert_eq!(flushes(), 6, "one comes before the scatter, and none after it");
        check(gpu, 4, seed_of("sender"));

        peer.read(gpu, pages, slot(3)).path(Path::Packed).submit().unwrap().wait().unwrap();
        assert_eq!(flushes(), 7);
        check(gpu, 3, seed_of("sender"));

        peer.write(gpu, pages, slot(3)).path(Path::Packed).submit().unwrap().wait().unwrap();
        assert_eq!(flushes(), 8, "one comes before the gather");

        gpu.withdraw().unwrap();
        assert_eq!(flushes(), 9);
    });
}
