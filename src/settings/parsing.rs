//! Reads each setting from text, as people type it.

use std::path::Path;
use std::time::Duration;

use super::{NAMES, Nics, Settings};
#[cfg(doc)]
use crate::error::ErrorKind::*;
use crate::error::{Result, err};
use crate::limits::{NAME_BYTES, RAILS, WORKERS};
use crate::net::ip::Ports;
use crate::os::clock::{self, Nanos};
use crate::proto::Tuning;
use crate::types::GpuRegistration;

/// What people call the verbs provider.
const VERBS: [&str; 5] = ["verbs", "ibverbs", "ib", "infiniband", "roce"];

/// Reads a size as people type it: `8192`, `8k`, `64 KiB`, `1.5GB`. Every unit is a power of 1024.
///
/// # Errors
///
/// - [`InvalidArgument`]: the text is not a size.
///
/// # Examples
///
/// ```
/// assert_eq!(fanrail::parse_size(" 64k")?, 65536);
/// # Ok::<(), fanrail::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.map(|size| size as usize)
        .map_err(|_| err!(InvalidArgument, "{text:?} is not a size such as 4096, 64K or 2GiB"))
}

/// Reads a time such as `500ms`. A bare number is seconds.
fn duration(text: &str) -> Result<Nanos, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok()) {
        Some(time) if time >= Duration::from_millis(1) => Ok(clock::nanos(time)),
        _ => Err("a time of 1ms or more, such as 500ms or 5s".into()),
    }
}

fn is_off(word: &str) -> bool {
    ["", "none"].contains(&word) || flag(word) == Ok(false)
}

fn ports(text: &str, examples: &str) -> Result<Option<Ports>, String> {
    let parsed = Ports::parse(&label(text)?);
    let expected = || format!("host:port, such as {examples}, or off");
    (!is_off(&text.to_lowercase())).then(|| parsed.ok_or_else(expected)).transpose()
}

fn port_range(text: &str) -> Result<(u16, u16), String> {
    let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port > 0);
    let range = text.split_once(['-', ':', '\u{2013}']).and_then(|it| port(it.0).zip(port(it.1)));
    range.filter(|(first, last)| first < last).ok_or("a range such as 15000-17000, or any".into())
}

fn flag(word: &str) -> Result<bool, String> {
    match word {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("true or false".into()),
    }
}

fn count(text: &str, most: usize) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("a number from 1 to {most}"))
}

/// Reads a number in decimal, or after `0x` in hexadecimal.
fn number_up_to(word: &str, most: u16) -> Result<u16, String> {
    let number = word.strip_prefix("0x").map_or(word.parse(), |it| u16::from_str_radix(it, 16));
    number.ok().filter(|&it| it <= most).ok_or_else(|| format!("a number from 0 to {most}"))
}

/// Partition keys are written in hexadecimal, so bare digits could mean either base, or an index.
fn partition(word: &str) -> Result<u16, String> {
    let key = number_up_to(word, u16::MAX).ok().filter(|_| word.starts_with("0x"));
    // The top bit says only whether a port is a full member.
    let key = key.map(|key| key & 0x7fff).filter(|&key| key != 0);
    key.ok_or("a partition key with its 0x, such as 0x8001, and not an index".into())
}

fn rate(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_normal() && *rate > 0.0)
        .ok_or_else(|| "a number above 0".into())
}

fn label(text: &str) -> Result<String, String> {
    (text.len() <= NAME_BYTES)
        .then(|| text.into())
        .ok_or_else(|| format!("at most {NAME_BYTES} bytes"))
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ']).map(str::trim).filter(|item| !item.is_empty())
}

fn gpus(word: &str) -> Result<Vec<u32>, String> {
    let mut gpus = Vec::new();
    for item in list(word).filter(|_| word == "0" || !is_off(word)) {
        let item = item.strip_prefix("cuda:").unwrap_or(item);
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let ordinal = |text: &str| text.parse().ok().filter(|&it: &u32| (it as usize) < WORKERS);
        let range = ordinal(first).zip(ordinal(last)).filter(|(first, last)| first <= last);
        let (first, last) = range.ok_or("CUDA ordinals such as 0,1 or 0-7, or none")?;
        let new: Vec<u32> = (first..=last).filter(|gpu| !gpus.contains(gpu)).collect();
        gpus.extend(new);
    }
    Ok(gpus)
}

impl Settings {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = name.trim().to_lowercase().replace('-', "_");
        if !NAMES.contains(&name.as_str()) {
            return Err(err!(
                InvalidArgument,
                "there is no setting {name:?}; there are {}",
                NAMES.join(", ")
            ));
        }
        match name.as_str() {
            // No error may show a secret.
            "secret" => return self.set_secret(value.as_bytes()),
            "secret_file" => return self.read_secret(Path::new(value.trim())),
            _ => {}
        }
        self.parse(&name, value.trim()).map_err(|expected| {
            let shown: String = value.chars().take(64).collect();
            err!(InvalidArgument, "setting `{name}` takes {expected}, not {shown:?}")
        })
    }

    /// Sets one setting. The error describes the values that it takes.
    fn parse(&mut self, name: &str, text: &str) -> Result<(), String> {
        let word = text.to_lowercase();
        let is_auto = ["", "auto", "default"].contains(&word.as_str());
        let unless_auto = |word: String| Some(word).filter(|_| !is_auto);
        match name {
            "provider" if word.replace('_', "-") == "efa-direct" => {
                (self.provider, self.fabric) = (Some("efa".into()), Some("efa-direct".into()));
            }
            // libfabric's own verbs provider cannot shut one peer out, and crashes as it closes.
            "provider" if VERBS.contains(&word.split(';').next().unwrap_or_default().trim()) => {
                self.provider = Some("verbs".into())
            }
            "provider" => self.provider = unless_auto(label(&word)?),
            "fabric" => match unless_auto(word.replace('_', "-")) {
                Some(other) if other != "efa" && other != "efa-direct" => {
                    Err("efa-direct, efa or auto")?
                }
                fabric => self.fabric = fabric,
            },
            "libfabric" => self.libfabric = Some(text.into()).filter(|_| !is_auto),
            "allow_emulation" => self.allow_emulation = flag(&word)?,
            // NCCL's variables use -1 for their defaults.
            "gid_index" if is_auto || word == "-1" => self.paths.gid_index = None,
            "gid_index" => self.paths.gid_index = Some(number_up_to(&word, 255)? as u8),
            "traffic_class" if is_auto || word == "-1" => self.paths.traffic_class = 0,
            "traffic_class" => self.paths.traffic_class = number_up_to(&word, 255)? as u8,
            "service_level" if is_auto || word == "-1" => self.paths.service_level = 0,
            "service_level" => self.paths.service_level = number_up_to(&word, 15)? as u8,
            "partition" => {
                self.paths.partition = (!is_auto).then(|| partition(&word)).transpose()?
            }
            "gpus" if is_auto && !word.is_empty() => self.gpus = None,
            "gpus" => self.gpus = Some(gpus(&word)?),
            "workers" if is_auto => self.workers = None,
            "workers" => self.workers = Some(count(text, WORKERS)?),
            "nics" if list(&word).next().is_none() || word == "all" || is_auto => {
                self.nics = Nics::All
            }
            "nics" if text.parse::<f64>().is_ok() => {
                self.nics = Nics::Count(count(text, WORKERS * RAILS)?)
            }
            "nics" => self.nics = Nics::Named(list(&word).map(String::from).collect()),
            "pin" => self.pin = flag(&word)?,
            "gpu_registration" => {
                self.gpu_registration = match word.replace(['-', '_'], "").as_str() {
                    "auto" => GpuRegistration::Auto,
                    "dmabuf" => GpuRegistration::DmaBuf,
                    "address" => GpuRegistration::Address,
                    _ => Err("auto, dma_buf or address")?,
                }
            }
            "flush" => self.flush = flag(&word)?,
            "staged" => self.staged = (!is_auto).then(|| flag(&word)).transpose()?,
            "local" => self.local = (!is_auto).then(|| flag(&word)).transpose()?,
            "ring" if is_auto => self.ring = None,
            "ring" if is_off(&word) => self.ring = Some(0),
            "ring" => {
                let fits = |bytes: &usize| *bytes == 0 || (128 << 10..=4 << 30).contains(bytes);
                self.ring = Some(
                    parse_size(text).ok().filter(fits).ok_or("0, or a size from 128KiB to 4GiB")?,
                );
            }
            "sms" if word == "all" || word == "0" => self.sms = 0,
            "sms" => self.sms = count(text, 1024).map_err(|expected| expected + ", or all")? as u32,
            "nic_gbps" => self.nic_gbps = (!is_auto).then(|| rate(text)).transpose()?,
            "nic_mops" => self.nic_mops = (!is_auto).then(|| rate(text)).transpose()?,
            "listen" => self.listen = ports(text, "127.0.0.1:7400, :7400 or eth0:7400-7407")?,
            "open_listener" => self.open_listener = flag(&word)?,
            "tcp_ports" if is_auto || word == "any" => self.tcp_ports = None,
            "tcp_ports" => self.tcp_ports = Some(port_range(text)?),
            "bind" => self.bind = Some(label(text)?).filter(|_| !is_auto),
            // The metrics need no secret, so only `:9400` may mean all addresses, and not `9400`.
            "metrics" if !text.contains(':') && !is_off(&word) => {
                Err("host:port, such as 127.0.0.1:9400 or :9400-9407, or off")?
            }
            "metrics" => self.metrics = ports(text, "127.0.0.1:9400 or 0.0.0.0:9400-9407")?,
            "name" => self.name = Some(label(text)?),
            "tag" => self.tag = label(text)?,
            "require_secret" => self.require_secret = flag(&word)?,
            "window" => {
                let bytes =
                    parse_size(text).ok().filter(|bytes| (4 << 10..=1 << 30).contains(bytes));
                self.tuning.window_bytes = bytes.ok_or("a size from 4KiB to 1GiB")?;
            }
            "deadline" => self.deadline = duration(text)?,
            "grace" => self.tuning.grace = duration(text)?,
            "nic_timeout" => self.tuning.nic_timeout = duration(text)?,
            "peer_timeout" => self.tuning.peer_timeout = duration(text)?,
            "forget_after" => self.tuning.forget_after = duration(text)?,
            "redial" if is_off(&text.to_lowercase()) => self.tuning.redial = 0,
            "redial" if flag(&text.to_lowercase()) == Ok(true) && text != "1" => {
                self.tuning.redial = Tuning::default().redial
            }
            "redial" => self.tuning.redial = duration(text).map_err(|it| it + ", or off")?,
            "connect_timeout" => self.tuning.connect_timeout = duration(text)?,
            _ => unreachable!("every name in NAMES is handled"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.set(name, value).map(|()| settings)
    }

    #[test]
    fn values_are_taken_as_people_type_them() {
        for text in ["64k", "64K", " 64KiB ", "64 kb", "65536", "65_536"] {
            assert_eq!(with("window", text).unwrap().tuning.window_bytes, 65536, "{text}");
        }
        for text in ["1500ms", "1.5", "1.5s", " 1s 500MS "] {
            assert_eq!(
                with("Peer-Timeout", text).unwrap().tuning.peer_timeout,
                1_500_000_000,
                "{text}"
            );
        }
        assert_eq!(with("provider", " EFA ").unwrap().provider.unwrap(), "efa");
        assert_eq!(with("provider", "efa_direct").unwrap().fabric.unwrap(), "efa-direct");
        assert_eq!(with("gpus", "3, 0-1,cuda:1").unwrap().gpus.unwrap(), [3, 0, 1]);
        assert_eq!(with("nics", " 4").unwrap().nics, Nics::Count(4));
        assert_eq!(
            with("gpu_registration", "DMA-BUF").unwrap().gpu_registration,
            GpuRegistration::DmaBuf
        );
        assert!(!with("pin", "Off").unwrap().pin);
        assert_eq!(with("gpus", "0").unwrap().gpus.unwrap(), [0]);
        assert_eq!(with("nics", "auto").unwrap().nics, Nics::All);
        assert!(
            ["off", "None", "false"].iter().all(|it| with("listen", it).unwrap().listen.is_none())
        );
    }

    #[test]
    fn the_settings_of_verbs_are_taken_as_people_type_them() {
        for text in ["verbs", "verbs;ofi_rxm", "Verbs; ofi_rxd", "RoCE", "InfiniBand"] {
            assert_eq!(with("provider", text).unwrap().provider.unwrap(), "verbs", "{text}");
        }
        let paths = |name, text| with(name, text).map(|it| it.paths).map_err(|it| it.to_string());
        assert_eq!(paths("gid_index", "3").unwrap().gid_index, Some(3));
        assert_eq!(paths("gid_index", "-1").unwrap().gid_index, None);
        assert_eq!(paths("traffic_class", "0x6A").unwrap().traffic_class, 106);
        assert_eq!(paths("service_level", " 15").unwrap().service_level, 15);
        for text in ["0x8001", "0X0001"] {
            assert_eq!(paths("partition", text).unwrap().partition, Some(1));
        }
        for text in ["8001", "1", "0x8000", "0x10001"] {
            assert!(paths("partition", text).unwrap_err().contains("such as 0x8001"), "{text}");
        }
        assert!(paths("service_level", "16").unwrap_err().contains("0 to 15"));
        assert!(paths("traffic_class", "256").unwrap_err().contains("0 to 255"));
    }

    #[test]
    fn a_bad_value_is_refused_with_what_would_do() {
        let bad =
            [("window", "12"), ("grace", "-1"), ("grace", "0"), ("nics", "0"), ("gpus", "2-1")];
        for (name, value) in
            bad.into_iter().chain([("fabric", "tcp"), ("listen", "eth0"), ("workers", "65")])
        {
            let message = with(name, value).err().unwrap().to_string();
            assert!(
                message.contains(&format!("`{name}` takes")) && message.contains(value),
                "{message}"
            );
        }
        assert!(with("windw", "1m").err().unwrap().to_string().contains("window"));
    }
}
