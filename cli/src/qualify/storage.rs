//! A trial for each assumption about GPUDirect Storage in `docs/status.md`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fanrail::{Counter, Device, ErrorKind, File, Layout, Region};

use super::report::{Finding, Report};
use super::sweep;

const BYTES: usize = 64 << 20;
const GDS: fanrail::Path = fanrail::Path::Gds;

const ASSUMPTIONS: [&str; 4] = [
    "cuFile counts a direct operation before it returns",
    "nvidia-fs keeps out of the page cache",
    "cuFile goes on while a stream is held",
    "gds is faster than posix from 256 KiB",
];

pub fn all(folder: Option<&Path>, is_quick: bool, report: &mut Report) -> Result<()> {
    let [counts, cache, holds, speed] = ASSUMPTIONS;
    let through_cache = writes_through_cache();
    let gds_file = folder.context("it needs --folder").and_then(|folder| {
        let path = folder.join(format!("fanrail-qualify-{}", std::process::id()));
        Ok((GdsFile::new(&path)?, path))
    });
    let (gds_file, path) = match gds_file {
        Ok(it) => it,
        Err(why) => {
            let not_tried = || Ok(Finding::NotTried(format!("{why:#}")));
            return ASSUMPTIONS.iter().try_for_each(|it| report.finding(it, not_tried()));
        }
    };
    report.finding(counts, gds_file.read(false))?;
    let finding = match through_cache.zip(writes_through_cache()) {
        Some((before, after)) if before == after => Finding::Holds("its count did not move".into()),
        Some((before, after)) => {
            Finding::Differs(format!("pg-cache went from {before} to {after}"))
        }
        None => Finding::NotTried("nvidia-fs shows no counts".into()),
    };
    report.finding(cache, Ok(finding))?;
    report.finding(holds, gds_file.read(true))?;
    report.finding(speed, rates(&path, is_quick))
}

/// A file that `gds` has written.
struct GdsFile {
    file: File,
    memory: Region,
    bytes: Vec<u8>,
}

impl GdsFile {
    fn new(path: &Path) -> Result<Self> {
        let memory = Region::alloc(Device::Cuda(0), BYTES)?;
        let bytes: Vec<_> = (0..BYTES).map(|at| (at % 251) as u8 + 1).collect();
        memory.copy_in(0, &bytes)?;
        let file = File::create_new(path)?;
        // The name stays until cuFile has taken the file, since it looks the name up.
        let written = file.write(&memory, Layout::range(0, 0, BYTES)).path(GDS).submit();
        let written = written.and_then(|it| it.wait());
        std::fs::remove_file(path)?;
        written?;
        Ok(Self { file, memory, bytes })
    }

    fn read(&self, holds_stream: bool) -> Result<Finding> {
        let (mut found, gate) = (vec![0; BYTES], Counter::new(Device::Host)?);
        self.memory.copy_in(0, &found)?;
        let read = self.file.read(&self.memory, Layout::range(0, 0, BYTES)).path(GDS);
        let read = read.layer_by_layer(&gate, 0, 1).deadline(Duration::from_secs(20)).submit()?;
        if holds_stream {
            // SAFETY: the null stream is always live.
            unsafe { read.hold_stream(std::ptr::null_mut()) }?;
        }
        gate.advance_now();
        match read.wait() {
            Err(why) if why.kind() == ErrorKind::Unavailable => {
                return Ok(Finding::Differs(why.to_string()));
            }
            outcome => outcome?,
        };
        self.memory.copy_out(0, &mut found)?;
        Ok(match found == self.bytes {
            true => Finding::Holds(format!("gds wrote and read {BYTES} bytes, and all were right")),
            false => Finding::Broken("gds read other bytes than it wrote".into()),
        })
    }
}

fn writes_through_cache() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/driver/nvidia-fs/stats").ok()?;
    text.split_whitespace().find_map(|word| word.strip_prefix("pg-cache="))?.parse().ok()
}

fn rates(file: &Path, is_quick: bool) -> Result<Finding> {
    let rate = |path| {
        let mut command = sweep::command(is_quick)?;
        command.args([path, "--op=read", "--memory=cuda", "--page-size=256K", "--json"]);
        sweep::figure(&sweep::output(command.arg("--file").arg(file))?, "gbps")
    };
    let (gds, posix) = (rate("--path=gds")?, rate("--path=posix")?);
    let detail = format!("gds read {gds:.1} Gbps, and posix {posix:.1}");
    Ok(if gds >= posix { Finding::Holds(detail) } else { Finding::Differs(detail) })
}
