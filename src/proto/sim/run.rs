//! Runs one seed: a storm of work and faults, a calm in which everything must work again, and a
//! parting after which nothing may be left.

use std::cell::RefCell;
use std::rc::Rc;

use super::ledger::Totals;
use super::net::{ALL_MACHINES, Conditions, MACHINES, Net};
use super::node::Node;
use super::workload::{Pool, Wishes};
use super::world::{Audit, Host, Profile, World};
use crate::os::clock::{MILLISECOND, NEVER, Nanos, SECOND};
use crate::proto::events::ToControl;
use crate::proto::{Limits, Tuning};
use crate::types::{PeerId, PeerState, WorkerId};

/// Shorter than the defaults, in the same proportions.
pub const TUNING: Tuning = Tuning {
    grace: 150 * MILLISECOND,
    nic_timeout: 200 * MILLISECOND,
    peer_timeout: 800 * MILLISECOND,
    forget_after: SECOND,
    connect_timeout: SECOND,
    redial: 20 * SECOND,
    window_bytes: 0,
    ticket_spin: MILLISECOND,
    // The last two of the crowd are refused, and an engine publishes exactly this many regions.
    limits: Limits { peers: ALL_MACHINES - 2, lost_peers: 8, regions: 4 },
};

/// This many of the crowd have a worker, which is more than it takes to hold a whole ring.
pub const WORKING_CROWD: usize = 8;

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (profile, conditions) = Profile::draw(&mut rng);
        Self::with(rng, profile, conditions)
    }

    pub fn with(mut rng: fastrand::Rng, profile: Profile, conditions: Conditions) -> Self {
        let mut net = Net::new(rng.fork(), conditions);
        net.ledger.is_control_sound =
            matches!(profile, Profile::DataFaults | Profile::BusyMachines);
        let tuning =
            Tuning { window_bytes: [8 << 10, 32 << 10, 8 << 20][rng.usize(..3)], ..TUNING };
        let (hosts, handovers, open_handovers, planned_transfers, revocations, connects, repairs) =
            Default::default();
        let net = Rc::new(RefCell::new(net));
        Self {
            net,
            rng,
            profile,
            tuning,
            hosts,
            dead_thawed_at: [0; ALL_MACHINES],
            handovers,
            open_handovers,
            planned_transfers,
            revocations,
            connects,
            requests: Vec::new(),
            repairs,
            is_calm: false,
        }
    }

    pub fn now(&self) -> Nanos {
        self.net.borrow().now
    }

    pub fn run(mut self) -> Totals {
        (0..MACHINES).for_each(|machine| self.boot(machine));
        self.connect_all();
        self.pass(self.rng.clone().u64(..20 * MILLISECOND));
        if self.profile == Profile::ManyBadPeers {
            self.pass_until("the connections", SECOND, Self::is_quiet);
            for machine in MACHINES..ALL_MACHINES {
                self.boot(machine);
                self.connect(machine, 1);
            }
            self.pass(50 * MILLISECOND);
        }
        for step in 0..self.rng.usize(20..60) {
            self.act();
            let pause =
                [0, 50_000, 300_000, 5 * MILLISECOND, 200 * MILLISECOND][self.rng.usize(..5)];
            let pause = self.rng.u64(..=pause);
            self.pass(pause);
            if step % 7 == 0 {
                self.audit(step % MACHINES);
            }
        }
        self.recover();
        self.part();
        (0..MACHINES).for_each(|machine| self.check_final_metrics(machine));
        std::mem::take(&mut self.net.borrow_mut().ledger.totals)
    }

    /// Repairs everything, and checks that every engine can then work with every other.
    fn recover(&mut self) {
        self.pass_until("the repairs", 5 * SECOND, Self::is_repaired);
        self.stop_losses();
        self.pass_until("the transfers and requests", 10 * SECOND, |world| {
            world.planned_transfers.is_empty() && world.requests.is_empty()
        });
        (0..self.open_handovers.len()).for_each(|handover| self.revoke(handover));
        let longest_fence = SECOND + 2 * self.net.borrow().conditions.registration;
        self.pass_until("the revocations", longest_fence, Self::is_quiet);
        if self.profile == Profile::ManyBadPeers {
            self.hosts[MACHINES..].fill_with(|| None);
            self.pass(self.tuning.peer_timeout);
        }
        // A link stays closed until the fence that it has asked for is done, and one worker's rotation
        // can make its peers rotate too. The last wait is long enough for a session that only one side
        // remembers to be found out.
        let settling = self.tuning.peer_timeout / 2;
        self.pass(settling);
        self.pass_until("the rotations", 4 * longest_fence, |world| {
            world.net.borrow().registering_until.iter().all(|at| world.now() >= at + settling)
        });

        self.is_calm = true;
        self.connect_all();
        self.pass_until("the connections", longest_fence + SECOND, Self::is_quiet);
        self.pass_until("the handshakes", SECOND, |world| {
            let up = |host: &Host| {
                host.node.peers.values().filter(|it| it.state == PeerState::Up).count()
            };
            world.hosts.iter().flatten().all(|host| up(host) == MACHINES)
        });
        for (owner, initiator) in
            (0..MACHINES * MACHINES).map(|pair| (pair / MACHINES, pair % MACHINES))
        {
            self.hand_over(owner, initiator, Wishes::default());
        }
        self.pass_until("the last transfers", 10 * SECOND, Self::is_quiet);
    }

    fn part(&mut self) {
        for machine in 0..MACHINES {
            let peers: Vec<PeerId> =
                self.hosts[machine].iter().flat_map(|it| it.node.peers.keys().copied()).collect();
            peers.into_iter().for_each(|peer| self.remove(machine, peer));
        }
        self.pass_until("the removals", 3 * SECOND, Self::is_quiet);
        self.pass(2 * self.tuning.connect_timeout);
        for Host { node, .. } in self.hosts.iter().flatten() {
            assert_eq!(node.control.resources_held(), [0; 3], "the control holds on to something");
            for data_plane in &node.data_planes {
                assert_eq!(data_plane.resources_held(), [0; 5], "a mover holds on to something");
                assert_eq!(data_plane.transport.admitted_peers(), 0, "a peer keeps its token");
            }
            let probed: usize =
                node.data_planes.iter().map(|data_plane| data_plane.transport.probed_dests()).sum();
            assert_eq!(
                self.net.borrow().dests[node.machine],
                probed as isize,
                "an address was not released"
            );
        }
    }

    pub fn boot(&mut self, machine: usize) {
        let node = Node::new(&self.net, machine, self.tuning);
        self.hosts[machine] =
            Some(Host { node, pools: Vec::new(), thawed_at: 0, audit: Audit::default() });
        if machine < MACHINES + WORKING_CROWD {
            self.add_worker(machine);
        }
    }

    pub fn add_worker(&mut self, machine: usize) {
        if let Some(Host { node, pools, .. }) =
            self.hosts[machine].as_mut().filter(|it| it.pools.len() < 2)
        {
            let worker: WorkerId = node.add_worker();
            pools.push(std::array::from_fn(|_| Pool::new(node, worker)));
        }
    }

    pub fn connect(&mut self, from: usize, to: usize) {
        if let Some((dial, host)) = self.dial(to).zip(self.hosts[from].as_mut()) {
            self.connects.push(host.node.call(|promise| ToControl::Connect(dial, promise)));
        }
    }

    /// Some pairs connect from both ends at once.
    pub fn connect_all(&mut self) {
        for (from, to) in (0..MACHINES * MACHINES).map(|pair| (pair / MACHINES, pair % MACHINES)) {
            if from <= to || self.is_calm || self.rng.bool() {
                self.connect(from, to);
            }
        }
    }

    pub fn is_quiet(&self) -> bool {
        let has_ticket = |&handover: &usize| self.handovers[handover].ticket.is_some();
        self.planned_transfers.is_empty()
            && self.revocations.is_empty()
            && self.connects.is_empty()
            && self.requests.is_empty()
            && !self.open_handovers.iter().any(has_ticket)
    }

    pub fn pass_until(&mut self, what: &str, limit: Nanos, is_done: impl Fn(&Self) -> bool) {
        self.step_until(what, 20 * MILLISECOND, limit, is_done);
    }

    /// Stops within `step` of the moment at which `is_done` holds.
    pub fn step_until(
        &mut self,
        what: &str,
        step: Nanos,
        limit: Nanos,
        is_done: impl Fn(&Self) -> bool,
    ) {
        let give_up_at = self.now() + limit;
        while !is_done(self) {
            assert!(self.now() < give_up_at, "{what} never ended");
            self.pass(step);
        }
    }

    /// Runs whatever is due next, and checks the promises after each step.
    pub fn pass(&mut self, time: Nanos) {
        let end = self.now() + time;
        let (mut first, mut action_at) = (self.first_thread(), self.next_action_at());
        loop {
            let mut net = self.net.borrow_mut();
            let (thread_at, machine, thread) = first;
            let event_at = net.next_event_at().unwrap_or(NEVER);
            let next = thread_at.min(event_at).min(action_at);
            net.now = net.now.max(next.min(end));
            if next > end {
                return;
            }
            if next == event_at {
                net.step();
                let woken = net.woken.pop();
                drop(net);
                if let Some((host, thread)) =
                    woken.and_then(|it| Some((self.hosts[it.0].as_mut()?, it.1)))
                {
                    host.node.wake_soon(thread);
                    first = first.min(host.node.next_run(thread));
                }
                continue;
            }
            drop(net);
            if let Some(host) = self.hosts[machine].as_mut().filter(|_| next == thread_at) {
                host.node.run(thread);
                // A rotation is too short for a look at random to find.
                let mut data_planes = host.node.data_planes.iter_mut();
                if data_planes.any(|it| std::mem::take(&mut it.transport.has_just_closed)) {
                    self.audit(machine);
                }
            }
            self.answer_redials(machine);
            self.repair();
            self.check();
            (first, action_at) = (self.first_thread(), self.next_action_at());
        }
    }

    fn first_thread(&self) -> (Nanos, usize, usize) {
        let mut first = (NEVER, 0, 0);
        for Host { node, .. } in self.hosts.iter().flatten() {
            for thread in 0..node.wake.len() {
                first = first.min(node.next_run(thread));
            }
        }
        first
    }
}
