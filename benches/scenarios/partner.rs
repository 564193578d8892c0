//! The peer of a scenario: a child process of this program, which publishes memory and answers
//! requests.

use std::io::{BufRead, BufReader};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};

use fanrail::{Peer, RemoteRegion, Ticket, TicketId};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getppid, kill_process, set_parent_process_death_signal,
    waitid,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::setup::{BenchEngine, monotonic, scattered};

pub const FLAG: &str = "--partner-of";
const TIMEOUT: Duration = Duration::from_secs(10);

/// The partner answers each request with a message, which is empty unless the request says more.
#[derive(Serialize, Deserialize)]
enum Request {
    Ping,
    /// Start writing this many bytes to us.
    Write(TicketId, usize),
    /// Answer with a ticket's id, and wait for the ticket.
    Ticket,
    /// Answer with the time at which that ticket ended.
    Arrival,
}

pub struct Partner {
    pub peer: Peer,
    /// The region of the partner's first worker.
    pub region: RemoteRegion,
    process: Process,
}

pub struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Process {
    /// Starts a partner with some environment variables that differ from ours.
    pub fn spawn(variables: &[(&str, &str)]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([FLAG, &process::id().to_string()]).envs(variables.iter().copied());
        Ok(Self(command.stdout(Stdio::piped()).spawn()?))
    }

    pub fn connect(mut self, local: &BenchEngine) -> Result<Partner> {
        let stdout = BufReader::new(self.0.stdout.take().ok_or("the partner has no pipe")?);
        let peer =
            local.engine.connect(stdout.lines().next().ok_or("the partner did not start")??)?;
        Ok(Partner { region: peer.region("0")?, peer, process: self })
    }
}

impl Partner {
    pub fn start(local: &BenchEngine) -> Result<Self> {
        Process::spawn(&[])?.connect(local)
    }

    /// Stops the partner with `SIGSTOP`, and returns once it has stopped.
    pub fn freeze(&self) -> Result<()> {
        let pid = Pid::from_child(&self.process.0);
        kill_process(pid, Signal::STOP)?;
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED)?;
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process.0), Signal::CONT)?)
    }

    /// The time of a message and its answer.
    pub fn round_trip(&self) -> Result<Duration> {
        let started = Instant::now();
        self.send(&Request::Ping)?;
        self.await_answer().map(|()| started.elapsed())
    }

    /// Asks the partner to write to us, under the ticket that this returns.
    pub fn request_write(&self, bytes: usize) -> Result<Ticket> {
        let ticket = self.peer.ticket()?;
        self.send(&Request::Write(ticket.id(), bytes)).map(|()| ticket)
    }

    pub fn ask_for_ticket(&self) -> Result<TicketId> {
        self.send(&Request::Ticket).and_then(|()| self.answer())
    }

    /// When the partner learned that the last ticket's write had arrived, by [`monotonic`].
    pub fn time_of_arrival(&self) -> Result<Duration> {
        self.send(&Request::Arrival).and_then(|()| self.answer())
    }

    pub fn await_answer(&self) -> Result<()> {
        self.answer()
    }

    fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        let message = self.peer.recv_timeout(TIMEOUT)?.ok_or("the partner did not answer")?;
        Ok(postcard::from_bytes(&message.bytes)?)
    }

    fn send(&self, request: &Request) -> Result<()> {
        Ok(self.peer.send(&postcard::to_stdvec(request)?)?)
    }
}

/// The partner's main loop. It runs until it is killed, at the latest when its parent ends.
pub fn serve(parent: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if Pid::as_raw(getppid()).to_string() != parent {
        return Err("the parent has ended".into());
    }
    let local = BenchEngine::start()?;
    println!("{}", local.engine.address());
    let mut arrival = Duration::ZERO;
    loop {
        let Some(message) = local.engine.recv_timeout(TIMEOUT)? else { continue };
        let peer = message.peer;
        match postcard::from_bytes(&message.bytes)? {
            Request::Ping => peer.send(&[])?,
            Request::Write(ticket, bytes) => {
                let write = peer.write(&local.regions[0], &peer.region("0")?, scattered(bytes));
                write.ticket(ticket).submit()?;
                peer.send(&[])?;
            }
            Request::Ticket => {
                let ticket = peer.ticket()?;
                peer.send(&postcard::to_stdvec(&ticket.id())?)?;
                ticket.wait()?;
                arrival = monotonic();
            }
            Request::Arrival => peer.send(&postcard::to_stdvec(&arrival)?)?,
        }
    }
}
