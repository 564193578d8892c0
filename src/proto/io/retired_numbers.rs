//! Keeps a queue-pair number that comes back from admitting an old writer.
//!
//! A packet names only the queue pair that it is for. A fenced peer that was frozen can send one at
//! any later time, with keys that are still good. If the NIC had meanwhile given that number to
//! another of our connections, only the packet's sequence number would keep it out. So a rail uses a
//! number again only once the peer has said that its own queue pair is gone. A peer that has
//! died never says so, and its number is given up after [`MOST_UNCONFIRMED`] later ones.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::os::clock::{Nanos, SECOND};
use crate::os::sync::lock;

/// No packet stays in a network for longer.
const PACKET_LIFETIME: Nanos = 3 * SECOND;

/// Bounds the memory that dead peers leave, and the queue pairs that one connection may have to make.
const MOST_UNCONFIRMED: usize = 4096;

#[derive(Default)]
struct State {
    numbers: FxHashSet<u32>,
    /// Each with the id of its connection, in the order of their retirement.
    unconfirmed: BTreeMap<u64, (u64, u32)>,
    /// By the id of the connection, its place in that order.
    places: FxHashMap<u64, u64>,
    retirements: u64,
    /// The numbers whose peers have disconnected, and when each may be used again.
    expiring: VecDeque<(Nanos, u32)>,
}

/// One rail's retired numbers. Its clones share them.
#[derive(Clone, Default)]
pub struct RetiredNumbers(Arc<Mutex<State>>);

impl RetiredNumbers {
    /// Must be called before the queue pair is destroyed.
    pub fn retire(&self, id: u64, number: u32) {
        let state = &mut *lock(&self.0);
        state.numbers.insert(number);
        state.retirements += 1;
        state.unconfirmed.insert(state.retirements, (id, number));
        state.places.insert(id, state.retirements);
        if state.unconfirmed.len() > MOST_UNCONFIRMED
            && let Some((place, (id, number))) = state.unconfirmed.pop_first()
        {
            state.numbers.remove(&number);
            if state.places.get(&id) == Some(&place) {
                state.places.remove(&id);
            }
        }
    }

    /// The peer's end of the connection is gone.
    pub fn confirm(&self, id: u64, now: Nanos) {
        let state = &mut *lock(&self.0);
        if let Some((_, number)) =
            state.places.remove(&id).and_then(|it| state.unconfirmed.remove(&it))
        {
            state.expiring.push_back((now + PACKET_LIFETIME, number));
        }
        while let Some(&(_, number)) = state.expiring.front().filter(|it| it.0 <= now) {
            state.expiring.pop_front();
            state.numbers.remove(&number);
        }
    }

    /// Makes queue pairs until one has a number that is not retired. The others are held until then,
    /// so that the NIC cannot offer them again.
    pub fn avoid<Q, E>(
        &self,
        mut make: impl FnMut() -> Result<Q, E>,
        number: impl Fn(&Q) -> u32,
    ) -> Result<Q, E> {
        let mut held = Vec::new();
        loop {
            let made = make()?;
            if !lock(&self.0).numbers.contains(&number(&made)) {
                return Ok(made);
            }
            held.push(made);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    /// The number that a connection gets from a NIC that always gives out its lowest free one.
    fn next(retired: &RetiredNumbers) -> Result<usize, ()> {
        let nic: Vec<Rc<usize>> = (0..3).map(Rc::new).collect();
        let lowest_free = || nic.iter().find(|it| Rc::strong_count(it) == 1).cloned();
        let made = retired.avoid(|| lowest_free().ok_or(()), |it| **it as u32);
        assert_eq!(nic.iter().filter(|it| Rc::strong_count(it) > 1).count(), made.iter().count());
        made.map(|it| *it)
    }

    #[test]
    fn a_number_is_used_again_only_after_its_writer_and_its_packets_have_gone() {
        let retired = RetiredNumbers::default();
        assert_eq!(next(&retired).unwrap(), 0);
        retired.retire(70, 0);
        retired.retire(71, 1);
        assert_eq!(next(&retired).unwrap(), 2);
        retired.confirm(71, 0);
        retired.confirm(99, PACKET_LIFETIME - 1);
        assert_eq!(next(&retired).unwrap(), 2);
        retired.confirm(99, 1000 * PACKET_LIFETIME);
        assert_eq!(next(&retired).unwrap(), 1, "the frozen writer keeps its number");
        retired.retire(72, 1);
        retired.retire(73, 2);
        assert!(next(&retired).is_err());
    }

    #[test]
    fn dead_peers_leave_only_their_latest_numbers() {
        let (retired, most) = (RetiredNumbers::default(), MOST_UNCONFIRMED as u32);
        (0..most).for_each(|number| retired.retire(number.into(), number));
        assert!(next(&retired).is_err());
        retired.retire(most.into(), most);
        assert_eq!(next(&retired).unwrap(), 0);
        (most + 1..3 * most).for_each(|number| retired.retire(number.into(), number));
        let state = lock(&retired.0);
        let held = [state.numbers.len(), state.unconfirmed.len(), state.places.len()];
        assert_eq!(held, [MOST_UNCONFIRMED; 3]);
    }
}
