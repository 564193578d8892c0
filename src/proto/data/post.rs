//! Turns queued transfers into operations, a batch at a time, on whichever route has room.

use std::ops::ControlFlow;

use super::op_table::{OpOwner, Piece};
use super::route::{CLASSES, Health, Route};
use super::snapshot::cause;
use super::{ActiveTransfer, DataPlane};
use crate::error::err;
use crate::metrics;
use crate::os::clock::{NEVER, Nanos};
use crate::proto::io::{BATCH_OPS, Batch, Copier, DataTransport, Op, PostError};
use crate::proto::wire::Immediate;
use crate::types::{Direction, Priority};

/// The most operations that one class may post in one turn, and that one link of that class may
/// post.
const CLASS_BUDGET: usize = 512;
const LINK_BUDGET: usize = 256;

/// Below this, splitting a piece over the rails gains less than the extra operations cost.
const LEAST_SPLIT_BYTES: usize = 128 << 10;
const MOST_PIECE_BYTES: usize = 512 << 10;

/// The operations that a route may hold once three quarters of its rail's queue are taken, so that
/// stuck peers cannot take the rest. In the last eighth of the queue, a route may hold only one.
const CROWDED_OPS: usize = 4;

/// An idle route gets a batch this short, so that the link's other NICs need not wait long for theirs.
const FIRST_OPS: usize = 4;

/// The write that wakes an owner goes this far ahead of a transfer's end. That is 170 µs at 400 Gbps,
/// in which its worker can wake its other threads.
const HEADS_UP_BYTES: usize = 8 << 20;

/// The longest piece of a transfer, given each route's share of its bytes.
#[inline]
pub fn piece_bytes(priority: Priority, bytes_per_route: usize) -> usize {
    match priority {
        Priority::Bulk => LEAST_SPLIT_BYTES,
        _ => bytes_per_route.clamp(LEAST_SPLIT_BYTES, MOST_PIECE_BYTES),
    }
}

/// Over how many routes to split a transfer, while this many other links have work of its class to
/// post. Their work fills the other NICs, so splitting further would only add operations.
#[inline]
pub fn routes_to_fill(routes: usize, other_links: usize) -> usize {
    (routes / (other_links + 1)).max(1)
}

impl ActiveTransfer {
    /// The part that the next piece belongs to, or `None` if all that may go has been posted.
    fn next_part(&mut self) -> Option<usize> {
        match self.retry.last() {
            Some(piece) => Some(piece.part as usize),
            None => self.has_open_work().then_some(self.position.part),
        }
    }

    /// Hands out pieces of `part` until `take` has had enough, or the part has none left.
    #[inline]
    fn walk(&mut self, part: usize, most: usize, mut take: impl FnMut(Piece) -> ControlFlow<()>) {
        if !self.retry.is_empty() {
            let next = || self.retry.pop_if(|piece| piece.part as usize == part);
            _ = std::iter::from_fn(next).try_for_each(take);
            return;
        }
        let is_write = self.submission.direction == Direction::Write;
        let layers = self.position.open_layers_of_part();
        self.position.cursor.walk(
            &self.submission.parts[part].layout,
            layers,
            most,
            #[inline(always)]
            |next| {
                let (local, remote) =
                    if is_write { (next.src, next.dst) } else { (next.dst, next.src) };
                take(Piece { part: part as u32, len: next.len as u32, local, remote })
            },
        );
    }
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    pub(super) fn post(&mut self, now: Nanos) -> bool {
        let mut total = 0;
        for class in 0..CLASSES {
            let mut posted = 0;
            for _ in 0..self.ready[class].len() {
                let Some(index) = self.ready[class].pop_front() else { break };
                let (count, is_usable) = self.post_on_link(index, class, now);
                // A transfer that failed in `post_on_link` may have been the last one of a peer
                // that is being forgotten.
                let Some(link) = self.links.get_mut(index) else { continue };
                link.is_ready[class] = is_usable && !link.queues[class].is_empty();
                if link.is_ready[class] {
                    self.ready[class].push_back(index);
                }
                posted += count;
                if posted >= CLASS_BUDGET {
                    break;
                }
            }
            total += posted;
        }
        total > 0
    }

    /// Gives each batch of a link's work to the route that has least in flight. Returns the operations
    /// posted, and whether the link is open and any route is up.
    fn post_on_link(&mut self, index: usize, class: usize, now: Nanos) -> (usize, bool) {
        // Bit `n` is set once the link's route `n` has refused.
        let (mut posted, mut refused) = (0, 0u64);
        while let Some(link) =
            self.links.get_mut(index).filter(|link| link.is_open() && !link.is_searching)
        {
            let first = link.queues[class].first(&self.transfers);
            let Some(transfer) = first.filter(|_| posted < LINK_BUDGET) else {
                return (posted, true);
            };
            let live = &mut self.transfers[transfer];
            let Some(part) = live.next_part().filter(|_| live.failure.is_none()) else {
                live.is_queued = false;
                link.queues[class].pop();
                continue;
            };
            // Among routes with equal loads, the NIC that has the fewest operations wins. Otherwise
            // small writes to many peers would all take the same NIC. Equal NICs take turns.
            let (mut best, mut least, mut is_any_up) = (None, (usize::MAX, 0), false);
            let (count, mut at) = (link.routes.len(), link.next_route);
            for _ in 0..count {
                at = if at < count { at } else { 0 };
                let route = &self.routes[link.routes[at]];
                let is_up = route.health == Health::Up;
                is_any_up |= is_up;
                let op_table = &self.op_tables[route.rail];
                let load = (route.total_load(), op_table.depth() - op_table.room());
                if is_up && refused >> at & 1 == 0 && load < least && route.room(class) > 0 {
                    (best, least) = (Some(at), load);
                }
                at += 1;
            }
            let Some(at) = best else { return (posted, is_any_up || refused != 0) };
            link.next_route = at + 1;
            let route = link.routes[at];
            match self.post_batch(transfer, part, route, class, now) {
                Some(count) => posted += count.max(1),
                None => refused |= 1 << at,
            }
        }
        (posted, false)
    }

    /// Returns `None` if the route can take nothing now.
    fn post_batch(
        &mut self,
        index: usize,
        part: usize,
        route_index: usize,
        class: usize,
        now: Nanos,
    ) -> Option<usize> {
        let (transfer, route) = (&mut self.transfers[index], &mut self.routes[route_index]);
        let (op_table, link) = (&mut self.op_tables[route.rail], &mut self.links[transfer.link]);
        let allowed = match op_table.room() {
            room if room < op_table.depth() / 8 => room.min(usize::from(route.in_flight == 0)),
            room if room < op_table.depth() / 4 => {
                room.min(CROWDED_OPS.saturating_sub(route.in_flight))
            }
            room if route.in_flight == 0 && link.routes.len() > 1 => room.min(FIRST_OPS),
            room => room.min(BATCH_OPS),
        };
        // An equal share for each route, so that even a small transfer uses every NIC.
        let bytes_per_route = transfer.submission.bytes.div_ceil(link.routes.len());
        // The link's last batches get smaller, so that its NICs finish together.
        let batch_bytes = match link.queues[class].len() {
            1 if transfer.unposted_bytes > 0 => transfer.unposted_bytes.div_ceil(link.routes.len()),
            _ => bytes_per_route,
        };
        let room = route.room(class);
        if allowed == 0 {
            return None;
        }
        let heads_up = transfer.heads_up.take_if(|_| transfer.unposted_bytes <= HEADS_UP_BYTES);
        let allowed = if heads_up.is_some() { 1 } else { allowed };
        if let Some(tag) = heads_up {
            transfer.immediate = Some((Immediate::heads_up(tag), None));
            self.outputs.extend(link.announce(now));
        }
        let regions = &transfer.submission.parts[part];
        let region = Some(regions.local);
        let keys = self.peers[&link.peer].keys.get(&(regions.remote, link.worker));
        let Some((remote_base, remote_key)) = keys
            .and_then(|keys| Some((keys.base, keys.keys.get(route.remote_rail)? ^ route.key_mask)))
        else {
            self.fail(index, err!(StaleRegion, "the peer has withdrawn the region"), now);
            return Some(0);
        };

        let routes = routes_to_fill(link.routes.len(), self.ready[class].len());
        let most =
            piece_bytes(transfer.submission.priority, transfer.submission.bytes.div_ceil(routes));
        let mut ops = [Op::default(); BATCH_OPS];
        let (mut count, mut bytes, mut cost) = (0, 0, 0);
        let owner =
            OpOwner { transfer: Some(index as u32), route: route_index as u32, posted_at: now };
        // The closure must be inlined. Otherwise it would build each entry on the stack, and stall
        // on reading it back.
        transfer.walk(
            part,
            most,
            #[inline(always)]
            |piece| {
                ops[count] =
                    Op { slot: 0, len: piece.len, local: piece.local, remote: piece.remote };
                count += 1;
                bytes += piece.len as usize;
                cost += Route::cost(piece.len);
                match count < allowed && bytes + piece.len as usize / 2 < batch_bytes && cost < room
                {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            },
        );
        op_table.insert(owner, part as u32, &mut ops[..count]);
        route.charge(class, count, cost);
        if count == 0 {
            transfer.immediate.take_if(|_| heads_up.is_some());
            return Some(0);
        }

        let (rail, dest, direction) = (route.rail, route.dest, transfer.submission.direction);
        let ops = &ops[..count];
        // The owner counts the writes of one epoch only. Otherwise it could end the ticket while a
        // write that it has counted is about to be posted again.
        transfer.immediate.take_if(|(_, epoch)| *epoch.get_or_insert(route.epoch) != route.epoch);
        let encoded: [u32; BATCH_OPS];
        let immediates = match transfer.immediate {
            Some((first, _)) => {
                encoded = std::array::from_fn(|at| {
                    Immediate { index: first.index + at as u8, ..first }.encode()
                });
                &encoded[..count]
            }
            None => &[],
        };
        let batch =
            Batch { rail, dest, direction, region, remote_base, remote_key, ops, immediates };
        let (posted, post_error) = match self.transport.post(&batch) {
            Ok(()) => (count, None),
            Err((posted, post_error)) => (posted, Some(post_error)),
        };
        transfer.immediate.iter_mut().for_each(|(next, _)| next.index += posted as u8);
        transfer.immediate.take_if(|_| heads_up.is_some());
        transfer.unposted_bytes = transfer.unposted_bytes.saturating_sub(bytes);
        transfer.in_flight += posted;
        self.in_flight += posted;
        for op in ops[posted..].iter().rev() {
            route.refund(class, 1, Route::cost(op.len));
            transfer.retry.extend(op_table.remove(op.slot).map(|slot| slot.piece));
        }
        route.busy_since = if posted > 0 { NEVER } else { route.busy_since.min(now) };
        match post_error {
            None | Some(PostError::Busy) => {}
            Some(PostError::NoRegion) => {
                self.fail(index, err!(StaleRegion, "the local region has been closed"), now);
            }
            Some(PostError::Failed(fault)) => {
                metrics::count(&mut self.nics[rail].traffic.errors, cause(Some(fault)), 1);
                self.count_route_failure(index, route_index, Some(fault), now);
            }
        }
        (posted > 0).then_some(posted)
    }
}
