//! Tells the control plane of the routes that stay down or lag, and tests a NIC when it asks.
//!
//! A failed operation does not say which of its two NICs has failed. So each end tries its own NIC
//! with other NICs, and the [control plane](crate::proto::control) compares the findings.

use super::DataPlane;
use super::route::{Carried, Health, Route};
use crate::os::clock::{MILLISECOND, Nanos};
use crate::proto::events::{FromWorker, RouteChange};
use crate::proto::incidents::Incident;
use crate::proto::io::{Copier, DataTransport};
use crate::proto::wire::{Finding, RailTest, Trouble};

/// The most remote NICs with which a test tries a NIC. It tries each twice.
const WITNESSES: usize = 6;

/// Routes are compared once they have worked for this long, and have carried this much each.
const SAMPLE_TIME: Nanos = 400 * MILLISECOND;
const SAMPLE_BYTES: u64 = 4 << 20;

/// A route is slow once it has lagged in this many samples in a row.
const SLOW_SAMPLES: u32 = 3;

/// A local rail and a remote one.
type Pair = (usize, usize);

/// A link's pairs of NICs that are in trouble. They outlast the routes, which a rotation replaces.
#[derive(Default)]
pub struct LinkOutages {
    down: Vec<DownPair>,
    /// Each pair that lagged in the last sample, and in how many samples in a row.
    lagging: Vec<(Pair, u32)>,
    sampled_at: Nanos,
}

struct DownPair {
    pair: Pair,
    since: Nanos,
    /// What failed, if the pair had carried pieces. Otherwise it may just be slow to connect.
    failure: Option<String>,
    is_reported: bool,
}

/// What a worker has learnt of one of its own NICs.
#[derive(Default)]
pub struct RailHealth {
    /// The probes in flight.
    pub probes: usize,
    /// When a probe last succeeded, and when a route last kept up with the others of its link.
    pub answered_at: Nanos,
    kept_up_at: Nanos,
    /// By [`Trouble`].
    tests: [Option<Test>; 2],
}

struct Test {
    began_at: Nanos,
    /// The link, the remote rail, and how many probes have gone there.
    witnesses: Vec<(usize, usize, u64)>,
}

fn pair_of(route: &Route) -> Pair {
    (route.rail, route.remote_rail)
}

/// Whether a route has carried under a third of the usual bytes, at over twice the usual latency.
fn lags(route: &Carried, all: &[Carried]) -> bool {
    let sorted = |measure: fn(&Carried) -> u64| {
        let mut values: Vec<u64> = all.iter().map(measure).collect();
        values.sort_unstable();
        values
    };
    route.bytes * 3 < sorted(|it| it.bytes)[all.len() / 2]
        && route.latency() > 2 * sorted(Carried::latency)[(all.len() - 1) / 2]
}

impl<T: DataTransport + ?Sized, C: Copier> DataPlane<T, C> {
    /// A route that was up has failed.
    pub(super) fn route_failed(&mut self, link: usize, route: usize, now: Nanos) {
        let (pair, failure) = (pair_of(&self.routes[route]), Some(self.describe(route)));
        let down = &mut self.links[link].outages.down;
        if down.iter().all(|it| it.pair != pair) {
            down.push(DownPair { pair, since: now, failure, is_reported: false });
        }
    }

    /// Ends the outages of the pairs that `is_over` picks.
    fn end_outages(&mut self, link: usize, is_over: impl Fn(Pair) -> bool) {
        let ended: Vec<_> =
            self.links[link].outages.down.extract_if(.., |it| is_over(it.pair)).collect();
        let peer = self.links[link].peer;
        for DownPair { pair, failure, is_reported, .. } in ended {
            let name = &self.peers[&peer].name;
            let failure = failure.map(|it| format!("a route to {name} failed for a moment: {it}"));
            if is_reported {
                let change =
                    RouteChange { failure, ..self.change(link, pair, Trouble::Down, false) };
                self.outputs.push(FromWorker::Route(peer, change));
            } else if let Some(text) = failure {
                self.outputs.push(FromWorker::Incident(Some(peer), Incident::Failover, text));
            }
        }
    }

    pub(super) fn route_works(&mut self, link: usize, route: usize) {
        let pair = pair_of(&self.routes[route]);
        self.end_outages(link, |it| it == pair);
    }

    fn change(&self, link: usize, pair: Pair, trouble: Trouble, has_begun: bool) -> RouteChange {
        let (their_worker, rails) = (self.links[link].worker, (pair.0 as u8, pair.1 as u8));
        RouteChange { their_worker, rails, trouble, has_begun, failure: None }
    }

    fn report_route(&mut self, link: usize, pair: Pair, trouble: Trouble, has_begun: bool) {
        let change = self.change(link, pair, trouble, has_begun);
        self.outputs.push(FromWorker::Route(self.links[link].peer, change));
    }

    /// Returns whether a pair is down that has yet to be reported.
    pub(super) fn review_link(&mut self, index: usize, now: Nanos) -> bool {
        let Some(link) = self.links.get_mut(index) else { return false };
        if self.peers[&link.peer].failure.is_some() {
            link.outages.down.retain(|it| it.is_reported);
            return false;
        }
        // While the peer rotates, no route can work.
        if !link.is_open() {
            link.outages.down.iter_mut().for_each(|it| it.since = now);
            return false;
        }
        if !link.is_searching {
            let routes = link.routes.iter().map(|&route| &self.routes[route]);
            let down: Vec<Pair> =
                routes.filter(|it| it.health != Health::Up).map(pair_of).collect();
            for &pair in &down {
                if link.outages.down.iter().all(|it| it.pair != pair) {
                    let new = DownPair { pair, since: now, failure: None, is_reported: false };
                    link.outages.down.push(new);
                }
            }
            self.end_outages(index, |pair| !down.contains(&pair));
            self.compare_routes(index, now);
        }
        let (mut due, mut is_waiting) = (Vec::new(), false);
        for it in self.links[index].outages.down.iter_mut().filter(|it| !it.is_reported) {
            let patience = self.tuning.nic_timeout / if it.failure.is_some() { 4 } else { 1 };
            it.is_reported = now >= it.since + patience;
            is_waiting |= !it.is_reported;
            due.extend(it.is_reported.then_some(it.pair));
        }
        due.into_iter().for_each(|pair| self.report_route(index, pair, Trouble::Down, true));
        is_waiting
    }

    /// Finds the routes of a link that lag. Connections that share one network are not compared.
    fn compare_routes(&mut self, index: usize, now: Nanos) {
        let link = &mut self.links[index];
        if !self.capabilities.has_devices || now < link.outages.sampled_at + SAMPLE_TIME {
            return;
        }
        let is_up = |route: &usize| self.routes[*route].health == Health::Up;
        let up: Vec<usize> = link.routes.iter().copied().filter(is_up).collect();
        let all: Vec<Carried> = up.iter().map(|&route| self.routes[route].carried).collect();
        if up.len() < 2
            || all.iter().map(|it| it.bytes).sum::<u64>() < SAMPLE_BYTES * up.len() as u64
        {
            return;
        }
        link.outages.sampled_at = now;
        let before = std::mem::take(&mut link.outages.lagging);
        for route in up {
            let route = &mut self.routes[route];
            let (pair, carried) = (pair_of(route), std::mem::take(&mut route.carried));
            if lags(&carried, &all) {
                let samples = before.iter().find(|it| it.0 == pair).map_or(0, |it| it.1);
                link.outages.lagging.push((pair, samples.saturating_add(1)));
            } else {
                self.rails[route.rail].kept_up_at = now;
            }
        }
        let slow = |list: &[(Pair, u32)]| -> Vec<Pair> {
            list.iter().filter(|it| it.1 >= SLOW_SAMPLES).map(|it| it.0).collect()
        };
        let (before, after) = (slow(&before), slow(&link.outages.lagging));
        for (these, those, has_begun) in [(&before, &after, false), (&after, &before, true)] {
            for &pair in these.iter().filter(|pair| !those.contains(pair)) {
                self.report_route(index, pair, Trouble::Slow, has_begun);
            }
        }
    }

    /// Starts a test, unless one is running. It always takes the NIC timeout, so that a route which
    /// was only held up has recovered before anything is concluded.
    pub(super) fn test_rail(&mut self, rail: usize, trouble: Trouble, now: Nanos) {
        if self.rails.get(rail).is_none_or(|it| it.tests[trouble as usize].is_some()) {
            return;
        }
        let mut witnesses = Vec::new();
        for (index, link) in self.links.iter().filter(|_| trouble == Trouble::Down) {
            if self.peers[&link.peer].failure.is_none() {
                let remotes = link.endpoints.rails.iter().enumerate().filter(|it| it.1.is_some());
                witnesses.extend(remotes.map(|(remote_rail, _)| (index, remote_rail, 0)));
            }
        }
        // They are spread over all peers, so that no single sick peer decides the test.
        let step = witnesses.len().div_ceil(WITNESSES).max(1);
        let witnesses = witnesses.into_iter().step_by(step).collect();
        self.rails[rail].tests[trouble as usize] = Some(Test { began_at: now, witnesses });
        self.is_reviewing = true;
        self.schedule_health_check(now);
    }

    /// Returns whether any test is still running.
    pub(super) fn advance_tests(&mut self, now: Nanos) -> bool {
        for rail in 0..self.rails.len() {
            for trouble in [Trouble::Down, Trouble::Slow] {
                let Some(mut test) = self.rails[rail].tests[trouble as usize].take() else {
                    continue;
                };
                if now >= test.began_at + self.tuning.nic_timeout {
                    let (name, finding) =
                        (self.rail_names[rail].clone(), self.finding(rail, trouble, &test));
                    let test = RailTest { name, trouble, finding };
                    self.outputs.push(FromWorker::RailTested(rail as u8, test));
                    continue;
                }
                // The second round is for a witness that was rotating during the first.
                let rounds = 1 + 2 * (now - test.began_at) / self.tuning.nic_timeout;
                for (link, remote_rail, probes) in &mut test.witnesses {
                    if *probes < rounds
                        && self.rails[rail].answered_at <= test.began_at
                        && self.probe_witness(*link, (rail, *remote_rail), now)
                    {
                        *probes = rounds;
                    }
                }
                self.rails[rail].tests[trouble as usize] = Some(test);
            }
        }
        self.rails.iter().flat_map(|rail| &rail.tests).any(Option::is_some)
    }

    fn finding(&self, rail: usize, trouble: Trouble, test: &Test) -> Finding {
        let (worked_at, failed_with) = match trouble {
            Trouble::Down => (self.rails[rail].answered_at, test.witnesses.len()),
            Trouble::Slow => {
                let lagging = self.links.iter().flat_map(|(_, link)| &link.outages.lagging);
                // A test may be shorter than a sample, so the sample before it counts too.
                let kept_up_at = self.rails[rail].kept_up_at + SAMPLE_TIME;
                (kept_up_at, lagging.filter(|it| it.0.0 == rail).count())
            }
        };
        match failed_with {
            _ if worked_at > test.began_at => Finding::Works,
            0 | 1 => Finding::Untested,
            _ => Finding::Fails,
        }
    }

    /// Posts a probe on a route that belongs to no link, and that lasts until the probe has ended.
    fn probe_witness(&mut self, index: usize, pair: Pair, now: Nanos) -> bool {
        let Some(link) = self.links.get(index).filter(|link| link.is_open()) else { return false };
        let Some(Some(remote)) = link.endpoints.rails.get(pair.1) else { return false };
        let op_table = &self.op_tables[pair.0];
        if op_table.room() <= op_table.depth() / 4 || !self.rail_is_open[pair.0] {
            return false;
        }
        let Some(dest) = self.transport.resolve(pair.0, link.peer, &remote.endpoint) else {
            return false;
        };
        let mut route = Route::new(index, link.endpoints.epoch, pair, (dest, remote.key_mask), 0);
        route.link = None;
        let scratch = (remote.scratch_base, remote.scratch_key);
        let route = self.routes.insert(route);
        let is_posted = self.post_probe(route, scratch, now).is_ok();
        self.free_route_if_idle(route);
        is_posted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_lags_only_if_it_carries_less_and_takes_longer() {
        let carried = |bytes, latency: u64| Carried { bytes, ops: 10, time: 10 * latency };
        for (odd_one, expected) in [((20, 50), true), ((20, 10), false), ((50, 90), false)] {
            for others in 1..4 {
                let mut all = vec![carried(100, 10); others];
                all.push(carried(odd_one.0, odd_one.1));
                assert_eq!(lags(&all[others], &all), expected, "{odd_one:?} among {others}");
                assert!(!lags(&all[0], &all));
            }
        }
    }
}
