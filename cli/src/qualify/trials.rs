//! A trial for each assumption about NICs in `docs/status.md`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fanrail::Engine;
use serde::de::DeserializeOwned;

use super::protocol::{OwnerCommand, Request, Run, SLOTS, Shape};
use super::report::{Finding, Report};
use super::sender::{Sender, SenderCommand};
use super::sweep;
use crate::child::{self, Child};

/// A frozen sender is woken after each of these counts of rotations. A number can come back at once,
/// when the keys first change, or when a NIC's 256 have all been used.
const WAKE_AFTER: [u64; 9] = [1, 2, 3, 9, 10, 17, 18, 130, 260];

/// A NIC that has room for the spare endpoints lets at least this many rotations share their keys.
const ROTATIONS_PER_KEY: u64 = 2;

/// How long to wait for late writes. It is longer than a NIC goes on retransmitting a packet.
const LATE_WRITE_WAIT: Duration = Duration::from_secs(5);

/// A worker has fallen asleep after this long. Woken at once, it answers well within the second.
const QUIET: Duration = Duration::from_millis(50);
const PROMPT: Duration = Duration::from_millis(2);

pub fn all(run: &Run, provider: &str, has_gpus: bool, report: &mut Report) -> Result<()> {
    let not_tried = |why: &str| Ok(Finding::NotTried(why.into()));
    let (is_efa, is_verbs) = (provider == "efa", provider == "verbs");
    let on_nics = |trial: &dyn Fn() -> _| match is_efa || is_verbs {
        true => trial(),
        false => not_tried("it is about RDMA NICs"),
    };
    let completions = hand_overs(run, &[Shape::Whole]);
    report.finding("A completion means that the bytes are in place", completions)?;
    let arrivals = hand_overs(run, &[Shape::Small, Shape::Packed, Shape::Packed]);
    report.finding("Immediate data means that its write is in place", arrivals)?;
    report.finding("An arrival wakes a sleeping worker", waking(run))?;
    report.finding("Nothing lands through a closed endpoint", closed_endpoints(run))?;
    let (numbers, keys) = rotations(run).unwrap_or_else(|error| {
        (
            Finding::NotTried("its trial is the next one's".into()),
            Finding::Broken(format!("could not finish: {error:#}")),
        )
    });
    report.finding(
        "A NIC has room for spare endpoints",
        if is_efa { Ok(numbers) } else { not_tried("it is about EFA") },
    )?;
    report.finding("A retired key lets no write in", Ok(keys))?;
    let kernels =
        if has_gpus { on_nics(&|| kernels(run)) } else { not_tried("it needs a GPU on each side") };
    report.finding("A kernel sees the NIC's bytes", kernels)?;
    report.finding("A NIC's errors are known and prompt", on_nics(&|| errors(run)))?;
    report.finding(
        "A NIC does as many operations a second as is assumed",
        on_nics(&|| operation_rate(run, has_gpus, if is_verbs { 4.0 } else { 1.0 })),
    )?;
    let flushing = if is_verbs {
        flushing_reads(run, has_gpus)
    } else {
        not_tried("it is about InfiniBand and RoCE")
    };
    report.finding("The read after each batch of writes costs little", flushing)?;
    let has_pair = fanrail::gpu_count() > 1;
    let local = if has_pair { two_gpus(run) } else { not_tried("it needs two GPUs") };
    report.finding("The local path works between two GPUs", local)
}

/// A new owner at the listener, so that no trial is affected by an earlier one.
struct Fixture<'a> {
    run: &'a Run,
    address: String,
    device: String,
}

impl<'a> Fixture<'a> {
    fn new(run: &'a Run) -> Result<Self> {
        run.ask(&Request::StartOwner).map(|(address, device)| Self { run, address, device })
    }

    fn sender(&self, number: usize) -> Result<Sender> {
        Sender::start(format!("sender {number}"), &self.address)
    }

    fn command<T: DeserializeOwned>(&self, command: OwnerCommand) -> Result<T> {
        self.run.ask(&Request::Owner(command))
    }

    fn issue_ticket(&self, sender: &Sender, slot: usize) -> Result<u64> {
        self.command(OwnerCommand::IssueTicket(sender.name.clone(), slot))
    }

    /// Has a sender fill a slot under a ticket. Returns the bytes that were wrong when the ticket
    /// arrived.
    fn hand_over(&self, sender: &Sender, slot: usize, shape: Shape, byte: u8) -> Result<usize> {
        self.write_under(self.issue_ticket(sender, slot)?, sender, slot, shape, byte)
    }

    fn write_under(
        &self,
        ticket: u64,
        sender: &Sender,
        slot: usize,
        shape: Shape,
        byte: u8,
    ) -> Result<usize> {
        let write = SenderCommand::Write { slot, shape, ticket, byte, is_endless: false };
        let act = || sender.execute(&write).and_then(|()| sender.execute(&SenderCommand::Wait));
        self.run.ask_during(&Request::Owner(OwnerCommand::Receive(slot, shape, byte)), act)
    }

    /// Has a sender write a slot without end. Returns once the writes are landing.
    fn flood(&self, sender: &Sender, slot: usize, shape: Shape) -> Result<()> {
        let ticket = self.issue_ticket(sender, slot)?;
        sender.execute(&SenderCommand::Write {
            slot,
            shape,
            ticket,
            byte: 0xf1,
            is_endless: true,
        })?;
        self.command(OwnerCommand::AwaitBytes(slot))
    }

    fn rotations(&self) -> Result<(u64, u64)> {
        self.command(OwnerCommand::CountRotations)
    }

    /// Waits for late writes, and adds the bytes that they changed to the `wrong` bytes found
    /// earlier.
    fn conclude(&self, wrong: usize, what: String) -> Result<Finding> {
        std::thread::sleep(if self.run.is_quick { LATE_WRITE_WAIT / 100 } else { LATE_WRITE_WAIT });
        let detail = |wrong| format!("{wrong} wrong bytes in {} memory, after {what}", self.device);
        Ok(match wrong + self.command::<usize>(OwnerCommand::CountOverwritten)? {
            0 => Finding::Holds(detail(0)),
            wrong => Finding::Broken(detail(wrong)),
        })
    }
}

/// The shapes take turns. An arrival that came early or twice would end a ticket, or scatter a
/// chunk, before its bytes were in place.
fn hand_overs(run: &Run, shapes: &[Shape]) -> Result<Finding> {
    let (fixture, rounds) = (Fixture::new(run)?, if run.is_quick { 3_u8 } else { 200 });
    let (sender, mut wrong) = (fixture.sender(0)?, 0);
    for round in 1..=rounds {
        for slot in 0..SLOTS {
            // Neighbouring hand-overs differ, so that a ring's stale bytes show.
            let byte = 1 + ((usize::from(round) * SLOTS + slot) % 255) as u8;
            wrong += fixture.hand_over(&sender, slot, shapes[slot % shapes.len()], byte)?;
        }
        wrong += fixture.command::<usize>(OwnerCommand::CountOverwritten)?;
    }
    let count = usize::from(rounds) * SLOTS;
    fixture.conclude(wrong, format!("{count} hand-overs, each checked on arrival and again later"))
}

/// A packed write ends only once its owner's worker has scattered it, so it shows a worker that
/// sleeps through an arrival.
fn waking(run: &Run) -> Result<Finding> {
    let (fixture, rounds) = (Fixture::new(run)?, if run.is_quick { 3 } else { 41 });
    let sender = fixture.sender(0)?;
    let median = |gap| {
        let time = |_| {
            let ticket = fixture.issue_ticket(&sender, 0)?;
            std::thread::sleep(gap);
            let started = Instant::now();
            fixture.write_under(ticket, &sender, 0, Shape::Packed, 1).map(|_| started.elapsed())
        };
        let mut times = (0..rounds).map(time).collect::<Result<Vec<_>>>()?;
        times.sort();
        anyhow::Ok(times[rounds / 2])
    };
    let (busy, quiet) = (median(Duration::ZERO)?, median(QUIET)?);
    let detail = format!("a hand-over took {busy:.1?}, and {quiet:.1?} after {QUIET:?} of quiet");
    Ok(if quiet < busy + PROMPT { Finding::Holds(detail) } else { Finding::Differs(detail) })
}

/// A NIC goes on sending only for a moment after its process freezes, so the sender is left running
/// in half of the rounds. Packed floods carry immediate data, which must end no later ticket.
fn closed_endpoints(run: &Run) -> Result<Finding> {
    let (fixture, count) = (Fixture::new(run)?, if run.is_quick { 4 } else { 100 });
    let (sender, mut wrong) = (fixture.sender(0)?, 0);
    for turn in 0..count {
        let (slot, shape) = (turn % SLOTS, [Shape::Whole, Shape::Packed][turn / 2 % 2]);
        fixture.flood(&sender, slot, shape)?;
        if turn % 2 == 0 {
            sender.process.freeze()?;
        }
        fixture.command::<()>(OwnerCommand::RevokeAll)?;
        let next_slot = (slot + 1) % SLOTS;
        let next_ticket = fixture.issue_ticket(&sender, next_slot)?;
        sender.process.thaw()?;
        sender.execute(&SenderCommand::Wait)?;
        if fixture.command::<usize>(OwnerCommand::CountEndedTickets)? > 0 {
            return Ok(Finding::Broken("a ticket ended that no write had used".into()));
        }
        wrong += fixture.write_under(next_ticket, &sender, next_slot, shape, 1)?;
        wrong += fixture.command::<usize>(OwnerCommand::CountOverwritten)?;
    }
    let (closed, _) = fixture.rotations()?;
    ensure!(closed > 0, "no endpoint was closed");
    fixture.conclude(wrong, format!("{count} floods were revoked, which closed {closed} endpoints"))
}

/// Restarts the owner while a sender is frozen. The new owner may get the same queue-pair numbers,
/// keys and addresses. Returns how many of its bytes the sender overwrote.
fn successors(run: &Run) -> Result<usize> {
    let restart = |_| {
        let fixture = Fixture::new(run)?;
        let sender = fixture.sender(0)?;
        fixture.flood(&sender, 0, Shape::Whole)?;
        sender.process.freeze()?;
        let successor = Fixture::new(run)?;
        sender.process.thaw()?;
        std::thread::sleep(LATE_WRITE_WAIT / 25);
        successor.command::<usize>(OwnerCommand::CountOverwritten)
    };
    (0..if run.is_quick { 1 } else { 10 }).map(restart).sum()
}

/// Returns the finding about queue-pair numbers, and the finding about keys.
fn rotations(run: &Run) -> Result<(Finding, Finding)> {
    let mut wrong = successors(run)?;
    let (fixture, wake_points) =
        (Fixture::new(run)?, &WAKE_AFTER[..if run.is_quick { 2 } else { 9 }]);
    let (rotation_trigger, trigger_slot) = (fixture.sender(SLOTS)?, SLOTS - 1);
    let mut frozen_senders = Vec::new();
    for slot in 0..wake_points.len() {
        let frozen = fixture.sender(slot)?;
        fixture.flood(&frozen, slot, Shape::Whole)?;
        frozen.process.freeze()?;
        frozen_senders.push(frozen);
    }
    fixture.command::<()>(OwnerCommand::RevokeAll)?;
    let mut attempts = 0..2 * WAKE_AFTER[8];
    for (&turn, frozen) in wake_points.iter().zip(frozen_senders) {
        while fixture.rotations()?.0 < turn {
            ensure!(attempts.next().is_some(), "revoking from a frozen peer closes no endpoint");
            // Only a peer that knows the current endpoints causes a rotation, so this sender writes
            // once first.
            wrong += fixture.hand_over(&rotation_trigger, trigger_slot, Shape::Whole, 1)?;
            rotation_trigger.process.freeze()?;
            fixture.issue_ticket(&rotation_trigger, trigger_slot)?;
            fixture.command::<()>(OwnerCommand::RevokeAll)?;
            rotation_trigger.process.thaw()?;
        }
        frozen.process.thaw()?;
        frozen.execute(&SenderCommand::Wait)?;
        wrong += fixture.command::<usize>(OwnerCommand::CountOverwritten)?;
    }
    let (rotations, rekeyings) = fixture.rotations()?;
    let detail = format!("{rekeyings} of {rotations} rotations registered the memory again");
    let has_room = rekeyings <= rotations.div_ceil(ROTATIONS_PER_KEY);
    let numbers = if has_room { Finding::Holds(detail) } else { Finding::Differs(detail) };
    Ok((
        numbers,
        fixture.conclude(
            wrong,
            format!("senders woke from {wake_points:?} rotations, and from restarts"),
        )?,
    ))
}

/// On the packed path, a kernel reads each slot of the ring as soon as the NIC has filled it.
fn kernels(run: &Run) -> Result<Finding> {
    let mut bytes = 0.0;
    for op in ["--op=write", "--op=read"] {
        let flags = [op, "--path=packed", "--page-size=1K", "--json"];
        bytes += sweep::figure(&sweep::bench_remote(run, true, false, &flags)?, "bytes")?;
    }
    Ok(Finding::Holds(format!("kernels scattered {bytes} bytes, and all were right")))
}

fn errors(run: &Run) -> Result<Finding> {
    let fixture = Fixture::new(run)?;
    let victim = fixture.sender(0)?;
    fixture.command::<()>(OwnerCommand::SetWriteTarget(victim.name.clone()))?;
    drop(victim);
    let (causes, seconds): (Vec<String>, f64) =
        fixture.command(OwnerCommand::WriteToKilledTarget)?;
    let detail = format!("a write to a killed process gave {causes:?} after {seconds:.3} s");
    let is_unknown = |cause: &String| cause == "Other" || cause == "Unanswered";
    let is_known = !causes.is_empty() && !causes.iter().any(is_unknown);
    Ok(if is_known { Finding::Holds(detail) } else { Finding::Differs(detail) })
}

/// One NIC should come close to its line rate with large pages.
fn flushing_reads(run: &Run, is_cuda: bool) -> Result<Finding> {
    let nic = super::minimal(Engine::builder()).build()?.info().workers[0].nics[0].clone();
    let Some(line) = nic.gbps else {
        return Ok(Finding::NotTried("the NIC reports no rate".into()));
    };
    let flags = ["--path=direct", "--page-size=64K", "--no-verify", "--json"];
    let gbps = sweep::figure(&sweep::bench_remote(run, is_cuda, true, &flags)?, "gbps")?;
    let detail = format!("one NIC wrote 64 KiB pages at {gbps:.1} of its {line} Gbps");
    Ok(match gbps >= 0.85 * line {
        true => Finding::Holds(detail),
        false => Finding::Differs(format!("{detail}. Compare `ib_write_bw -s 65536`")),
    })
}

fn operation_rate(run: &Run, is_cuda: bool, assumed: f64) -> Result<Finding> {
    let flags = ["--path=direct", "--page-size=256", "--no-verify", "--json"];
    let millions =
        sweep::figure(&sweep::bench_remote(run, is_cuda, true, &flags)?, "pages_per_s")? / 1e6;
    let detail = format!("one NIC did {millions:.3} million writes of 256 B a second");
    Ok(match (0.7..1.4).contains(&(millions / assumed)) {
        true => Finding::Holds(detail),
        false => Finding::Differs(format!("{detail}. Set FANRAIL_NIC_MOPS={millions:.3}")),
    })
}

fn two_gpus(run: &Run) -> Result<Finding> {
    let flags = ["--memory=cuda", "--workers=1", "--path=local"];
    // Each process takes its first GPU, and must see the other's.
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0,1".into());
    let mut gpus: Vec<_> = visible.split(',').take(2).collect();
    gpus.reverse();
    let mut command = child::command("bench")?;
    command.arg("--listen=127.0.0.1:0").args(flags).env("CUDA_VISIBLE_DEVICES", gpus.join(","));
    let target = Child::spawn(command, "target")?;
    let mut command = sweep::command(run.is_quick)?;
    command.args(["--connect", &target.line()?, "--page-size=64K", "--json"]).args(flags);
    let gbps = sweep::figure(&sweep::output(&mut command)?, "gbps")?;
    Ok(Finding::Holds(format!("64 KiB pages went at {gbps:.0} Gbps, and all were right")))
}
