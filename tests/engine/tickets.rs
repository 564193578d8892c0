//! Tickets that are used as meant, and tickets that are not.

use fanrail::ErrorKind::*;
use fanrail::{Access, Device, Layout, PageSet, Pages, Path, TicketId, TicketOptions};

use crate::harness::*;

on_every_fabric!(
    a_ticket_arrives_after_the_last_of_its_transfers,
    one_failed_transfer_fails_its_ticket_and_the_others,
    unknown_spent_and_declined_tickets_move_nothing,
    a_region_can_require_tickets,
    arrivals_are_credited_to_their_own_sender_and_ticket,
    a_transfer_that_breaks_its_tickets_terms_moves_nothing,
    transfers_fill_a_tickets_pages_together,
    a_ticket_with_bad_pages_is_not_made,
    the_largest_tickets_reach_the_peer_until_its_room_is_full,
);

fn grant_slots(owner: &Node, access: Access, slots: &[u32], transfers: usize) -> TicketId {
    owner.with((access, slots.to_vec(), transfers), |host, (access, slots, transfers)| {
        let options = TicketOptions::new().access(access).transfers(transfers);
        let options = options.pages(&host.memory, PageSet::new(SLOT_BYTES, slots));
        host.tickets.push(host.peer("sender").ticket_with(&options).unwrap());
        host.tickets.last().unwrap().id()
    })
}

fn a_transfer_that_breaks_its_tickets_terms_moves_nothing(setup: &Setup) {
    let (owner, sender) = setup.pair();
    let cases = [
        (Access::Read, "pages", vec![0, 1], "is for reading", "wrong direction"),
        (Access::Write, "pages", vec![0, 2], "page 2 of layer 0", "strayed"),
        (Access::Write, "echo", vec![0, 1], "a region that", "strayed"),
        (Access::Write, "pages", vec![0], "first in page 1 of layer 0", "unwritten"),
    ];
    for path in [Path::Direct, Path::Packed, Path::Local] {
        for (access, region, slots, ours, theirs) in cases.clone() {
            let ticket = grant_slots(&owner, access, &[0, 1], 1);
            let case = (ticket, path, region.to_owned(), slots, ours.to_owned());
            let is_available = sender.with(case, |host, (ticket, path, region, slots, words)| {
                let (peer, pages) = (host.peer("owner"), Pages::new(SLOT_BYTES, &slots, &slots));
                let write = peer.write(&host.memory, &peer.region(&region).unwrap(), pages);
                let write = write.path(path).ticket(ticket).submit();
                write.map(|it| fails(it.wait(), Refused, &[&words])).is_ok()
            });
            if !is_available {
                assert_eq!(path, Path::Local);
                say("skipped: this setup has no local path");
                break;
            }
            owner.with(theirs.to_owned(), |host, words| {
                fails(host.ticket_outcome(), Refused, &["sender", &words]);
                (0..3).for_each(|at| check(&host.memory, at, seed_of("owner")));
            });
        }
    }
}

fn transfers_fill_a_tickets_pages_together(setup: &Setup) {
    let (owner, sender) = setup.pair();
    let repeated = grant_slots(&owner, Access::Write, &[0, 1], 2);
    let filled = grant_slots(&owner, Access::Write, &[1, 0], 2);
    let read = grant_slots(&owner, Access::Read, &[2, 3], 1);
    sender.with((repeated, filled, read), |host, (repeated, filled, read)| {
        write_under(host, 0, repeated).unwrap();
        fails(write_under(host, 0, repeated), Refused, &["second time"]);
        write_under(host, 0, filled).unwrap();
        let rest = Layout::range(SLOT_BYTES, SLOT_BYTES, SLOT_BYTES);
        host.write_by("owner", rest).ticket(filled).submit().unwrap().wait().unwrap();
        host.read("owner", 3).ticket(read).submit().unwrap().wait().unwrap();
        check(&host.memory, 3, seed_of("owner"));
    });
    owner.run(|host| {
        assert_eq!(host.ticket_outcome().unwrap().bytes, SLOT_BYTES);
        assert_eq!(host.ticket_outcome().unwrap().bytes, 2 * SLOT_BYTES);
        fails(host.ticket_outcome(), Refused, &["twice"]);
        [0, 1].into_iter().for_each(|at| check(&host.memory, at, seed_of("sender")));
    });
}

fn a_ticket_with_bad_pages_is_not_made(setup: &Setup) {
    let (owner, _sender) = setup.pair();
    owner.run(|host| {
        let (peer, writing) = (host.peer("sender"), TicketOptions::new().access(Access::Write));
        let with = |set| writing.clone().pages(&host.memory, set);
        let refuses = |options, kind, words| fails(peer.ticket_with(&options), kind, &[words]);
        refuses(with(PageSet::new(SLOT_BYTES, [SLOTS as u32])), OutOfRange, "outside the region");
        refuses(with(PageSet::range(usize::MAX, 2)), OutOfRange, "outside the region");
        refuses(with(PageSet::new(8, [3, 5, 3])), InvalidArgument, "page 3 is named twice");
        let twice = with(PageSet::new(8, [3])).pages(&host.memory, PageSet::range(30, 9));
        refuses(twice, InvalidArgument, "byte 30 of a region is named twice");
        refuses(with(PageSet::range(0, 8)).access(Access::ReadWrite), InvalidArgument, "access");

        let other = host.engine.alloc(Device::Host, 8).unwrap();
        let options = writing.clone().pages(&other, PageSet::range(0, 8));
        refuses(options.clone(), InvalidArgument, "not published");
        other.publish("other", Access::Read).unwrap();
        refuses(options.clone(), Refused, "access");
        drop(peer.ticket_with(&options.clone().access(Access::Read)).unwrap());
        other.withdraw().unwrap();
        refuses(options, InvalidArgument, "not published");
    });
}

fn the_largest_tickets_reach_the_peer_until_its_room_is_full(setup: &Setup) {
    use fanrail::limits::{TICKET_BYTES, TICKET_BYTES_PER_PEER};
    const PAGES: u32 = (TICKET_BYTES as u32 - 64) / 4;
    let (owner, sender) = setup.pair();
    let ticket = owner.run(|host| {
        let options = TicketOptions::new().access(Access::Write);
        let options = options.pages(&host.memory, PageSet::new(1, 0..PAGES));
        let peer = host.peer("sender").clone();
        for _ in 0..TICKET_BYTES_PER_PEER / TICKET_BYTES {
            host.tickets.push(peer.ticket_with(&options).unwrap());
        }
        fails(peer.ticket_with(&options), QueueFull, &["pages"]);
        host.tickets.last().unwrap().id()
    });
    sender.with(ticket, |host, ticket| {
        let all = Layout::range(0, 0, PAGES as usize);
        host.write_by("owner", all).ticket(ticket).submit().unwrap().wait().unwrap();
    });
    owner.run(|host| assert_eq!(host.ticket_outcome().unwrap().bytes, PAGES as usize));
}

fn grant_three(owner: &Node) -> TicketId {
    owner.run(|host| {
        let options = TicketOptions::new().transfers(3);
        host.tickets.push(host.peer("sender").ticket_with(&options).unwrap());
        host.tickets[0].id()
    })
}

fn write_under(host: &Host, at: usize, ticket: TicketId) -> fanrail::Result<fanrail::Report> {
    host.write("owner", at).ticket(ticket).submit()?.wait()
}

/// Messages follow whatever was said before them, so the owner is up to date afterwards.
fn catch_up(owner: &Node, sender: &Node) {
    sender.run(|host| host.peer("owner").send(b"").unwrap());
    owner.run(|host| host.engine.recv_timeout(PATIENCE).unwrap().map(drop).unwrap());
}

fn a_ticket_arrives_after_the_last_of_its_transfers(setup: &Setup) {
    let (owner, sender) = setup.pair();
    let ticket = grant_three(&owner);
    sender.with(ticket, |host, ticket| {
        write_under(host, 0, ticket).unwrap();
        host.read("owner", 1).ticket(ticket).submit().unwrap().wait().unwrap();
        check(&host.memory, 1, seed_of("owner"));
    });
    catch_up(&owner, &sender);
    assert!(owner.run(|host| host.tickets[0].poll().is_none()));
    sender.with(ticket, |host, ticket| _ = write_under(host, 2, ticket).unwrap());
    owner.run(|host| {
        let report = host.tickets[0].wait().unwrap();
        assert_eq!((report.bytes, report.emulated), (3 * SLOT_BYTES, false));
        [0, 2].into_iter().for_each(|at| check(&host.memory, at, seed_of("sender")));
        assert_eq!(host.tickets[0].revoke().wait().unwrap(), report);
    });
}

fn one_failed_transfer_fails_its_ticket_and_the_others(setup: &Setup) {
    let (owner, sender) = setup.pair();
    let ticket = grant_three(&owner);
    sender.flood(&owner, 0, Some(ticket));
    sender.with(ticket, |host, ticket| {
        host.write("owner", 1).ticket(ticket).submit().map(|it| host.transfers.push(it)).unwrap();
        host.transfers[1].cancel();
        fails(host.outcome(), Cancelled, &[]);
        fails(host.outcome(), Cancelled, &["another of its transfers"]);
        fails(write_under(host, 2, ticket), UnknownTicket, &[]);
    });
    owner.run(|host| fails(host.ticket_outcome(), Cancelled, &["sender"]));
}

fn unknown_spent_and_declined_tickets_move_nothing(setup: &Setup) {
    let (owner, sender) = setup.pair();
    let [spent, declined, revoked] = [(); 3].map(|()| owner.grant(&sender).unwrap());
    owner.run(|host| fails(host.tickets.pop().unwrap().revoke().wait(), Revoked, &[]));
    catch_up(&owner, &sender);
    sender.with((spent, declined, revoked), |host, (spent, declined, revoked)| {
        write_under(host, 0, spent).unwrap();
        host.peer("owner").decline(declined).unwrap();
        for ticket in [spent, declined, revoked, TicketId(0), TicketId(u64::MAX)] {
            fails(write_under(host, 1, ticket), UnknownTicket, &[&ticket.to_string()]);
        }
    });
    owner.run(|host| {
        fails(host.ticket_outcome(), Refused, &["sender"]);
        assert_eq!(host.ticket_outcome().unwrap().bytes, SLOT_BYTES);
        check(&host.memory, 1, seed_of("owner"));
    });
}

fn a_region_can_require_tickets(setup: &Setup) {
    let (owner, sender) = setup.pair();
    owner.run(|host| {
        host.memory.withdraw().unwrap();
        host.memory.publish_ticketed("pages", Access::ReadWrite).unwrap();
    });
    sender.with(owner.grant(&sender).unwrap(), |host, ticket| {
        eventually("it hears", || host.links["owner"].1.is_stale());
        host.meet(host.peer("owner").clone());
        fails(host.write("owner", 0).submit(), Refused, &["ticket"]);
        fails(host.read("owner", 0).submit(), Refused, &["ticket"]);
        write_under(host, 1, ticket).unwrap();
    });
    owner.run(|host| {
        host.ticket_outcome().unwrap();
        check(&host.memory, 0, seed_of("owner"));
        check(&host.memory, 1, seed_of("sender"));
    });
}

fn arrivals_are_credited_to_their_own_sender_and_ticket(setup: &Setup) {
    let (owner, idler) = setup.pair();
    let left_open = owner.grant(&idler).unwrap();
    let senders = ["a", "b", "c"].map(|name| setup.node(name));
    senders.iter().for_each(|sender| sender.connect(&owner));
    for (at, sender) in senders.iter().enumerate() {
        let tickets: Vec<_> = (0..50).map(|_| owner.grant(sender).unwrap()).collect();
        sender.begin((at, tickets, left_open), |host, (at, tickets, stolen)| {
            fails(write_under(host, SLOTS - 1, stolen), UnknownTicket, &[]);
            let (peer, pages) = &host.links["owner"];
            // Each ticket is known by its length.
            for (index, ticket) in tickets.into_iter().enumerate().rev() {
                let layout = fanrail::Layout::range(0, at * SLOT_BYTES, 1 + 50 * at + index);
                drop(peer.write(&host.memory, pages, layout).ticket(ticket).submit().unwrap());
            }
        });
    }
    owner.run(|host| {
        for (len, ticket) in host.tickets.iter().enumerate().skip(1) {
            assert_eq!(ticket.wait().unwrap().bytes, len);
        }
        assert!(host.tickets[0].poll().is_none());
        check(&host.memory, SLOTS - 1, seed_of("owner"));
        host.tickets.clear();
    });
    senders.iter().for_each(Node::answer::<()>);
}
