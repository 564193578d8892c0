//! The builder: one typed method for each setting of an engine.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Engine;
#[cfg(doc)]
use crate::error::ErrorKind::*;
use crate::error::{Error, Result};
use crate::settings::{Nics, Settings};
use crate::types::GpuRegistration;

/// Settings for an [`Engine`]. It starts from the `FANRAIL_*` variables, which its methods override.
///
/// A bad value is reported by [`build`](Self::build).
#[derive(Clone)]
#[must_use]
pub struct Builder {
    settings: Settings,
    error: Option<Error>,
}

impl Builder {
    pub(super) fn new() -> Self {
        let mut settings = Settings::default();
        Self { error: settings.read_environment().err(), settings }
    }

    /// Opens the NICs, starts the engine's threads, and binds its ports.
    ///
    /// # Errors
    ///
    /// - [`InvalidArgument`]: a setting or a `FANRAIL_*` variable is bad, or the engine needs a
    ///   secret and has none.
    /// - [`Unavailable`]: the machine lacks libfabric, the provider, a usable NIC or a GPU that was
    ///   named.
    /// - [`LimitExceeded`]: the settings ask for too many workers.
    /// - [`Io`]: a port cannot be bound, or a thread or a descriptor cannot be made.
    /// - [`Fabric`], [`Cuda`], [`Memory`]: opening a NIC or a GPU failed.
    /// - [`Forked`]: the process was forked while its parent was stuck in libfabric.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let engine = fanrail::Engine::builder()
    ///     .provider("tcp")
    ///     .listen("127.0.0.1:0")
    ///     .peer_timeout(Duration::from_secs(2))
    ///     .build()?;
    /// assert!(engine.listening_on().is_some());
    /// # Ok::<(), fanrail::Error>(())
    /// ```
    pub fn build(self) -> Result<Engine> {
        self.error.map_or_else(|| Engine::start(self.settings), Err)
    }

    /// Returns the settings, and the error for the first bad value.
    pub(crate) fn into_parts(self) -> (Settings, Option<Error>) {
        (self.settings, self.error)
    }

    /// Sets any setting from text, as its `FANRAIL_*` variable would. A setting has the name of its
    /// method here.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.error = self.error.or(self.settings.set(name, value).err());
        self
    }

    /// Like [`set`](Self::set), but reports a bad name or value now.
    ///
    /// # Errors
    ///
    /// - [`InvalidArgument`]: there is no such setting, or the value is bad.
    pub fn try_set(&mut self, name: &str, value: &str) -> Result<()> {
        self.settings.set(name, value)
    }

    fn time(self, name: &str, time: Duration) -> Self {
        self.set(name, &humantime::format_duration(time).to_string())
    }

    /// `efa`, `verbs` for InfiniBand and RoCE, or another libfabric provider such as `tcp`. The default
    /// is `efa` or `verbs`, whichever the machine has, and there is no falling back to another.
    pub fn provider(self, name: &str) -> Self {
        self.set("provider", name)
    }

    /// `efa-direct` or `efa`. The default is `efa-direct` where the device and libfabric have it.
    pub fn fabric(self, name: &str) -> Self {
        self.set("fabric", name)
    }

    /// The path of `libfabric.so.1`, instead of the usual search.
    pub fn libfabric(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.libfabric = Some(path.into());
        self
    }

    /// Accepts an EFA device on which libfabric imitates RDMA with messages.
    pub fn allow_emulation(mut self, allow: bool) -> Self {
        self.settings.allow_emulation = allow;
        self
    }

    /// On InfiniBand and RoCE, uses the GID at this index of each port's table. The default is the
    /// best one: RoCE v2 and a routable address come first.
    pub fn gid_index(self, index: u8) -> Self {
        self.set("gid_index", &index.to_string())
    }

    /// On InfiniBand and RoCE, the traffic class of every packet that has one. The default is 0.
    pub fn traffic_class(self, class: u8) -> Self {
        self.set("traffic_class", &class.to_string())
    }

    /// On InfiniBand and RoCE, the service level, from 0 to 15. The default is 0.
    pub fn service_level(self, level: u8) -> Self {
        self.set("service_level", &level.to_string())
    }

    /// On InfiniBand, the key of the partition to use, such as `0x8001`. The default is the first in
    /// each port's table.
    pub fn partition(self, key: u16) -> Self {
        self.set("partition", &format!("{key:#06x}"))
    }

    /// Starts a worker for each of these CUDA ordinals, and refuses other GPUs' memory. By default,
    /// a GPU's worker starts when its memory is first registered.
    pub fn gpus(self, ordinals: impl IntoIterator<Item = u32>) -> Self {
        let ordinals: Vec<String> = ordinals.into_iter().map(|gpu| gpu.to_string()).collect();
        self.set("gpus", &ordinals.join(","))
    }

    /// Starts this many workers that belong to no GPU. Without GPUs, the default is one for every
    /// four NICs.
    pub fn workers(self, count: usize) -> Self {
        self.set("workers", &count.to_string())
    }

    /// Uses at most this many NICs. Host workers share that number, and each GPU's worker may use
    /// all of it. On tcp, it is the number of connections to a peer.
    pub fn nics(self, count: usize) -> Self {
        self.set("nics", &count.to_string())
    }

    /// Uses only these NICs, by device name or PCI address.
    pub fn nics_named<S: AsRef<str>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        let names = names.into_iter().map(|name| name.as_ref().trim().to_lowercase());
        self.settings.nics = Nics::Named(names.collect());
        self
    }

    /// Whether each worker is pinned to a core. The default is true.
    pub fn pin(mut self, pin: bool) -> Self {
        self.settings.pin = pin;
        self
    }

    /// Forces one way of registering GPU memory.
    pub fn gpu_registration(mut self, method: GpuRegistration) -> Self {
        self.settings.gpu_registration = method;
        self
    }

    /// Flushes the NICs' writes to every GPU before each outcome and each copy of the packed
    /// path, and not only to the GPUs that need it. The default is false.
    pub fn flush(mut self, always: bool) -> Self {
        self.settings.flush = always;
        self
    }

    /// Whether GPU memory that the NICs cannot reach may go through host memory. The default is to
    /// allow that only if a provider other than `efa` and `verbs` is named.
    pub fn staged(mut self, allow: bool) -> Self {
        self.settings.staged = Some(allow);
        self
    }

    /// Whether peers on this machine may copy without the NICs. The default is to allow that only if
    /// no provider or fabric is named.
    pub fn local(mut self, allow: bool) -> Self {
        self.settings.local = Some(allow);
        self
    }

    /// The size of each of a worker's rings, for the packed and staged paths. 0 turns those off.
    /// The default is 256 MiB of GPU memory, and 16 MiB of host memory.
    pub fn ring(self, bytes: usize) -> Self {
        self.set("ring", &bytes.to_string())
    }

    /// The most streaming multiprocessors that a copy kernel uses. 0 lifts the limit. The default is 16.
    pub fn sms(self, count: u32) -> Self {
        self.set("sms", &count.to_string())
    }

    /// Overrides the speed of one NIC that the engine assumes when it estimates each path's time.
    /// The default is what the NIC reports.
    pub fn nic_gbps(self, gbps: f64) -> Self {
        self.set("nic_gbps", &gbps.to_string())
    }

    /// Overrides the millions of operations a second that the engine assumes one NIC can do when it
    /// estimates each path's time. The default is 1 on EFA, and 4 on InfiniBand and RoCE.
    pub fn nic_mops(self, millions: f64) -> Self {
        self.set("nic_mops", &millions.to_string())
    }

    /// Listens on this TCP `host:port`, and gives the engine's address to whoever connects.
    ///
    /// `:7400` listens on all addresses, and the host may be an interface such as `eth0`. Port 0
    /// takes a free port, and a range such as `7400-7407` takes the first free one. A listener that
    /// other hosts can reach needs a [`secret`](Self::secret).
    pub fn listen(self, host_and_port: &str) -> Self {
        self.set("listen", host_and_port)
    }

    /// Lets a listener that other hosts can reach run without a secret. Anyone who reaches its port
    /// can then read and write every published region. The default is false.
    pub fn open_listener(mut self, is_open: bool) -> Self {
        self.settings.open_listener = is_open;
        self
    }

    /// The only local address of a provider such as tcp. `set("bind", "eth0")` names an interface.
    ///
    /// The default is the address that the engine listens on. If that is none or all of them, tcp
    /// uses all of this machine's addresses, and reaches each peer by the route to it.
    pub fn bind(self, address: IpAddr) -> Self {
        self.set("bind", &address.to_string())
    }

    /// Serves the metrics over HTTP on this `host:port`. With a range, such as `0.0.0.0:9400-9407`,
    /// it takes the first port that is free. The default is `off`.
    pub fn metrics(self, host_and_ports: &str) -> Self {
        self.set("metrics", host_and_ports)
    }

    /// What peers call this engine in logs and errors. The default is `hostname/pid`.
    pub fn name(self, name: &str) -> Self {
        self.set("name", name)
    }

    /// Admits only peers with the same tag, such as a model and its page layout.
    pub fn tag(self, tag: &str) -> Self {
        self.set("tag", tag)
    }

    /// Admits only peers that prove the same secret, and connects only to addresses that are signed
    /// with it. Make it long and random. White space around it is dropped.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.error = self.error.or(self.settings.set_secret(secret.as_ref()).err());
        self
    }

    /// Reads the [`secret`](Self::secret) from a file, such as one that Kubernetes mounts.
    pub fn secret_file(mut self, path: impl AsRef<Path>) -> Self {
        self.error = self.error.or(self.settings.read_secret(path.as_ref()).err());
        self
    }

    /// Refuses to start without a secret. Set it in a program whose address travels where strangers
    /// can read it. The default is false.
    pub fn require_secret(mut self, is_required: bool) -> Self {
        self.settings.require_secret = is_required;
        self
    }

    /// The most bytes in flight for one priority between one pair of NICs. Below that, the window
    /// follows the NIC's speed. The default is 8 MiB.
    pub fn window(self, bytes: usize) -> Self {
        self.set("window", &bytes.to_string())
    }

    /// The deadline of a transfer that sets none. The default is 60 s.
    pub fn deadline(self, limit: Duration) -> Self {
        self.time("deadline", limit)
    }

    /// How long a peer has to acknowledge that it has stopped using memory that we take back. After
    /// that, the engine cuts the peer off from the memory. The default is 500 ms.
    pub fn grace(self, period: Duration) -> Self {
        self.time("grace", period)
    }

    /// How long a NIC may be silent before its pieces go to the others. The default is 1 s.
    pub fn nic_timeout(self, limit: Duration) -> Self {
        self.time("nic_timeout", limit)
    }

    /// How long a peer may be silent before it is lost. The default is 4 s.
    pub fn peer_timeout(self, limit: Duration) -> Self {
        self.time("peer_timeout", limit)
    }

    /// How long a lost peer may take to return before it is gone. The default is 60 s.
    pub fn forget_after(self, limit: Duration) -> Self {
        self.time("forget_after", limit)
    }

    /// How long [`Engine::connect`] tries. The default is 10 s.
    pub fn connect_timeout(self, limit: Duration) -> Self {
        self.time("connect_timeout", limit)
    }

    /// How long a peer that was dialled by `host:port` is dialled again, once it has fallen silent
    /// or left. The default is an hour, and zero turns that off.
    pub fn redial(self, limit: Duration) -> Self {
        if limit.is_zero() { self.set("redial", "off") } else { self.time("redial", limit) }
    }
}
