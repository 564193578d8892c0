//! What goes wrong, and when it is put right.

use super::ledger::PAGES;
use super::net::{ALL_MACHINES, Link, MACHINES, NICS};
use super::node::text;
use super::run::WORKING_CROWD;
use super::workload::{Stage, Wishes};
use super::world::{Profile, Repair, World};
use crate::os::clock::{MILLISECOND, NEVER, Nanos, SECOND};
use crate::proto::events::ToControl;
use crate::types::Path;

impl World {
    /// Freezes the whole crowd, while machine 1 has a full window of messages for each member.
    fn freeze_crowd(&mut self) {
        let hub_has_pages = |world: &Self| {
            world.hosts[1].iter().flat_map(|it| &it.pools[0]).all(|it| it.free.len() > PAGES / 3)
        };
        for member in MACHINES..MACHINES + WORKING_CROWD {
            if self.net.borrow().frozen_until[member] <= self.now() && hub_has_pages(self) {
                let (owner, initiator) = if self.rng.bool() { (1, member) } else { (member, 1) };
                let (path, is_prompt) = (Some(Path::Packed), true);
                self.hand_over(owner, initiator, Wishes { path, is_prompt, ..Wishes::default() });
            }
        }
        let while_they_work = self.rng.u64(..MILLISECOND + 8 * self.net.borrow().conditions.jitter);
        self.pass(while_they_work);
        let until = self.now() + self.rng.u64(..3 * SECOND);
        for machine in MACHINES..ALL_MACHINES {
            let Some(host) = self.hosts[machine].as_mut() else { continue };
            host.thawed_at = host.thawed_at.max(until);
            self.net.borrow_mut().frozen_until[machine] = host.thawed_at;
            let (serial, hub) = (host.node.serial, &mut self.hosts[1].as_mut().unwrap().node);
            let Some(peer) = hub.session_with(serial) else { continue };
            let sent = &mut hub.peers.get_mut(&peer).unwrap().messages_sent;
            if *sent == 0 {
                *sent = 32;
                (1..=32).for_each(|number| hub.command(ToControl::Send(peer, text(number))));
            }
        }
    }
    pub fn inject_fault(&mut self) {
        let (now, other) = (self.now(), self.rng.usize(..MACHINES));
        let machine =
            if self.profile == Profile::OneBadPeer { 0 } else { self.rng.usize(..MACHINES) };
        let longest = [20, 400, 2500][self.rng.usize(..3)] * MILLISECOND;
        let until = now + self.rng.u64(..longest);
        let broken = [Link::Failing, Link::Silent][self.rng.usize(..2)];
        let nics = [0..1, 1..2, 2..3, 0..NICS][self.rng.usize(..4)].clone();
        let shared = self.net.clone();
        let mut net = shared.borrow_mut();
        match (self.profile, self.rng.usize(..9)) {
            (Profile::ManyBadPeers, _) => {
                drop(net);
                self.freeze_crowd();
            }
            (Profile::BusyMachines, 0..3) => {
                let Some(host) = &mut self.hosts[machine] else { return };
                // The peers may give up on a longer stall.
                let until = until.min(now + self.tuning.stall_limit() / 2);
                host.thawed_at = host.thawed_at.max(until);
                host.node.stalled = (self.rng.usize(1..host.node.wake.len()), until);
            }
            (Profile::BusyMachines, _) | (Profile::Chaos, 8) => {
                net.gpu_busy_until[machine] = until.min(now + 3 * self.tuning.grace);
            }
            (Profile::OneBadNic, _) => {
                net.links[machine][0] = broken;
                self.repairs.push((until, Repair::Nic(machine, 0)));
            }
            (Profile::DataFaults, _) | (_, 0) => {
                net.data_links[machine][nics.clone()].fill(broken);
                self.repairs.extend(nics.map(|nic| (until, Repair::Nic(machine, nic))));
            }
            (_, 1) => {
                net.links[machine][nics.clone()].fill(broken);
                self.repairs.extend(nics.map(|nic| (until, Repair::Nic(machine, nic))));
            }
            (_, 2) => {
                // Sometimes in one direction only.
                (net.is_cut[machine][other], net.is_cut[other][machine]) = (true, self.rng.bool());
                self.repairs.push((until, Repair::Cable(machine, other)));
            }
            (_, 3 | 4) => {
                let Some(host) = &mut self.hosts[machine] else { return };
                host.thawed_at = host.thawed_at.max(until);
                net.frozen_until[machine] = host.thawed_at;
            }
            (_, 7 | 8) => {
                let Some(host) = &mut self.hosts[machine] else { return };
                host.thawed_at = host.thawed_at.max(until);
                host.node.stalled = (self.rng.usize(..host.node.wake.len()), until);
            }
            (_, 5) => {
                drop(net);
                self.kill(machine, until);
            }
            _ => {
                drop(net);
                let Some(host) = self.hosts[machine].as_mut().filter(|it| it.thawed_at <= now)
                else {
                    return;
                };
                host.node.stop_at = host.node.stop_at.min(now + self.tuning.grace);
                host.node.control.close(now);
                host.node.wake_soon(0);
            }
        }
    }

    fn kill(&mut self, machine: usize, until: Nanos) {
        if let Some(host) = self.hosts[machine].take() {
            let thawed_at = host.thawed_at.min(self.now());
            self.dead_thawed_at[machine] = self.dead_thawed_at[machine].max(thawed_at);
            self.net.borrow_mut().frozen_until[machine] = 0;
            self.repairs.push((until, Repair::Boot(machine)));
        }
    }

    pub fn next_action_at(&self) -> Nanos {
        let starts = self.planned_transfers.iter().map(|planned| match planned.stage {
            Stage::Waiting(at) => at,
            _ => NEVER,
        });
        self.repairs.iter().map(|repair| repair.0).chain(starts).min().unwrap_or(NEVER)
    }

    pub fn repair(&mut self) {
        let now = self.now();
        for machine in 0..MACHINES {
            let stopping =
                self.hosts[machine].as_ref().map(|it| &it.node).filter(|it| it.stop_at != NEVER);
            if stopping
                .is_some_and(|node| now >= node.stop_at || node.control.has_said_goodbye(now))
            {
                self.kill(machine, now + 10 * MILLISECOND);
            }
        }
        while let Some(at) = self.repairs.iter().position(|repair| repair.0 <= now) {
            match self.repairs.swap_remove(at).1 {
                Repair::Boot(machine) => {
                    self.boot(machine);
                    (0..MACHINES).for_each(|other| self.connect(machine, other));
                }
                Repair::Nic(machine, nic) => {
                    let mut net = self.net.borrow_mut();
                    (net.links[machine][nic], net.data_links[machine][nic]) = (Link::Up, Link::Up);
                    // A port can come back with another address.
                    if net.conditions.is_connected
                        && self.rng.u8(..4) == 0
                        && let Some(host) = &mut self.hosts[machine]
                    {
                        host.node
                            .data_planes
                            .iter_mut()
                            .for_each(|it| it.transport.has_moved = true);
                    }
                }
                Repair::Cable(one, other) => {
                    let mut net = self.net.borrow_mut();
                    (net.is_cut[one][other], net.is_cut[other][one]) = (false, false);
                }
            }
        }
    }

    /// Whether every fault has been put right.
    pub fn is_repaired(&self) -> bool {
        let is_well =
            |host: &super::world::Host| host.node.stop_at == NEVER && host.thawed_at <= self.now();
        self.repairs.is_empty() && self.hosts.iter().flatten().all(is_well)
    }

    pub fn stop_losses(&mut self) {
        let conditions = &mut self.net.borrow_mut().conditions;
        (conditions.op_loss, conditions.frame_loss) = (0, 0);
    }
}
