//! Every setting and its default. [`parsing`] reads them from text.

mod environment;
mod parsing;

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::environment::variable_of;
pub use self::parsing::parse_size;
use crate::error::{Error, Result, err};
use crate::net::PathOptions;
use crate::net::ip::Ports;
use crate::os::clock::{self, Nanos};
use crate::proto::Tuning;
use crate::proto::wire::Key;
use crate::types::GpuRegistration;

/// The names of the settings. Each has a variable: `FANRAIL_` and the name in capitals.
pub const NAMES: [&str; 38] = [
    "provider",
    "fabric",
    "libfabric",
    "allow_emulation",
    "gid_index",
    "traffic_class",
    "service_level",
    "partition",
    "gpus",
    "workers",
    "nics",
    "pin",
    "gpu_registration",
    "flush",
    "staged",
    "local",
    "ring",
    "sms",
    "nic_gbps",
    "nic_mops",
    "listen",
    "open_listener",
    "bind",
    "tcp_ports",
    "metrics",
    "name",
    "tag",
    "secret",
    "secret_file",
    "require_secret",
    "window",
    "deadline",
    "grace",
    "nic_timeout",
    "peer_timeout",
    "forget_after",
    "connect_timeout",
    "redial",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Nics {
    All,
    Count(usize),
    /// Device names or PCI addresses.
    Named(Vec<String>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub provider: Option<String>,
    pub fabric: Option<String>,
    pub libfabric: Option<PathBuf>,
    pub allow_emulation: bool,
    /// Its timeout is not set: see [`path_options`](Self::path_options).
    pub paths: PathOptions,
    pub gpus: Option<Vec<u32>>,
    pub workers: Option<usize>,
    pub nics: Nics,
    pub pin: bool,
    pub gpu_registration: GpuRegistration,
    pub flush: bool,
    pub staged: Option<bool>,
    pub local: Option<bool>,
    pub ring: Option<usize>,
    pub sms: u32,
    pub nic_gbps: Option<f64>,
    pub nic_mops: Option<f64>,
    pub listen: Option<Ports>,
    pub open_listener: bool,
    /// Anything that [`Selection::of`](crate::net::ip::Selection::of) takes.
    pub bind: Option<String>,
    /// The first and the last port that tcp endpoints may listen on.
    pub tcp_ports: Option<(u16, u16)>,
    /// Not passed to the doctor's children, whose engines would take the ports.
    #[serde(skip)]
    pub metrics: Option<Ports>,
    pub name: Option<String>,
    pub tag: String,
    pub secret: Option<Key>,
    pub require_secret: bool,
    pub deadline: Nanos,
    pub tuning: Tuning,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            provider: None,
            fabric: None,
            libfabric: None,
            allow_emulation: false,
            paths: PathOptions::default(),
            gpus: None,
            workers: None,
            nics: Nics::All,
            pin: true,
            gpu_registration: GpuRegistration::Auto,
            flush: false,
            staged: None,
            local: None,
            ring: None,
            sms: crate::copy::kernel::DEFAULT_BLOCKS,
            nic_gbps: None,
            nic_mops: None,
            listen: None,
            open_listener: false,
            bind: None,
            tcp_ports: None,
            metrics: None,
            name: None,
            tag: String::new(),
            secret: None,
            require_secret: false,
            deadline: 60 * clock::SECOND,
            tuning: Tuning::default(),
        }
    }
}

/// The longest secret. A path such as `/dev/urandom` would otherwise be read for ever.
const SECRET_BYTES: usize = 64 << 10;

pub const HOW_TO_MAKE_A_SECRET: &str = "Make one with `openssl rand -hex 32`, and give it to every \
    engine of the deployment in FANRAIL_SECRET, or in a file that FANRAIL_SECRET_FILE names";

/// Adds a setting's name and variable to an error that the setting has caused.
pub fn blame(name: &str) -> impl FnOnce(Error) -> Error {
    let variable = variable_of(name);
    move |error| Error::new(error.kind(), format!("setting `{name}` ({variable}): {error}"))
}

impl Settings {
    /// The same settings for an engine that listens nowhere, but binds where this one would.
    pub fn without_listener(&self) -> Self {
        let listen_ip = || Some(self.listen.as_ref()?.ip().ok()?.to_string());
        Self { listen: None, bind: self.bind.clone().or_else(listen_ip), ..self.clone() }
    }

    pub fn path_options(&self) -> PathOptions {
        PathOptions { nic_timeout: self.tuning.nic_timeout, ..self.paths }
    }

    /// A running engine has replaced `auto` with its back end's default.
    pub fn may_stage(&self) -> bool {
        self.staged == Some(true)
    }

    /// By default, naming a provider or a fabric turns the local path off, so that tests and
    /// benchmarks measure what they name.
    pub fn may_copy_locally(&self) -> bool {
        self.local.unwrap_or(self.provider.is_none() && self.fabric.is_none())
    }

    /// Whether a path that needs the GPU's kernels was asked for, rather than on by default.
    pub fn insists_on_kernels(&self) -> bool {
        self.may_stage() || self.local == Some(true) || self.ring.is_some_and(|bytes| bytes > 0)
    }

    /// White space around the secret is dropped, so that a file and a variable give the same one.
    pub fn set_secret(&mut self, secret: &[u8]) -> Result<()> {
        self.secret = match secret.trim_ascii() {
            [] => Err(err!(InvalidArgument, "the secret is empty. {HOW_TO_MAKE_A_SECRET}"))?,
            long if long.len() > SECRET_BYTES => {
                Err(err!(InvalidArgument, "the secret is longer than {SECRET_BYTES} bytes"))?
            }
            secret => Some(Key(secret.to_vec())),
        };
        Ok(())
    }

    pub fn read_secret(&mut self, path: &Path) -> Result<()> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(2 * SECRET_BYTES as u64).read_to_end(&mut bytes))
            // The path is not shown, in case the secret itself was given in its place.
            .map_err(|cause| err!(InvalidArgument, "cannot read the `secret_file`: {cause}"))?;
        self.set_secret(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|error| err!(InvalidArgument, "in {path:?}, {error}"))
    }
}
