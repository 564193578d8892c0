//! `fanrail qualify`, with both sides on this machine.

#[allow(dead_code, reason = "each of the program's tests uses a part of it")]
mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;

fn scratch(name: &str) -> PathBuf {
    let path =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}.md", std::process::id()));
    let _ = fs::remove_file(&path);
    path
}

fn side(flags: &str) -> Option<Command> {
    let mut command = over_soft_efa(fanrail("qualify", flags))?;
    command.env("SOFT_EFA_DEVICES", "2").env("FANRAIL_SECRET", "hush").env("FANRAIL_GPUS", "none");
    command.env("CUDA_VISIBLE_DEVICES", "");
    Some(command)
}

/// The connector's end, and its report.
fn qualify(name: &str, variables: &[(&str, &str)]) -> Option<(Ended, String)> {
    let (mut listener, report) = (Run::start(&mut side("--listen 127.0.0.1:0")?), scratch(name));
    let mut command = side(&format!("--quick --connect {}", listener.address()))?;
    let ended = run(command.arg("--report").arg(&report).envs(variables.iter().copied()));
    let text = fs::read_to_string(&report).unwrap();
    fs::remove_file(report).unwrap();
    assert_eq!(text, ended.stdout);
    assert!(ended.code != Some(0) || listener.end().code == Some(0));
    Some((ended, text))
}

/// How many assumptions the manual lists.
fn listed_assumptions() -> usize {
    let page = include_str!("../../docs/status.md");
    let sections = page.split("\n## ").filter(|section| section.starts_with("Assumptions about"));
    sections.flat_map(str::lines).filter(|line| line.starts_with("- ")).count()
}

#[test]
fn the_report_has_the_checks_the_rates_and_every_assumption() {
    let Some((ended, report)) = qualify("healthy", &[]) else { return };
    assert_eq!(ended.code, Some(0), "{report}{}", ended.stderr);
    assert!(report.contains("LD_PRELOAD=") && !report.contains("hush"), "{report}");
    assert_eq!(report.matches("pass  nics").count(), 2, "{report}");
    assert_eq!(report.matches(" 64 KiB ").count(), 6, "{report}");

    let assumptions = report.split_once("## Assumptions").unwrap().1;
    assert_eq!(assumptions.matches("\n### ").count(), listed_assumptions());
    assert_eq!(assumptions.matches("holds: 0 wrong bytes").count(), 4, "{assumptions}");
    assert!(assumptions.contains("spare endpoints\n\n    holds: "), "{assumptions}");
}

#[test]
fn a_nic_that_drops_writes_breaks_an_assumption() {
    // Past the writes that try a new connection, so that every step gets under way.
    let Some((ended, report)) = qualify("dropping", &[("SOFT_EFA_DISCARD", "0:40")]) else {
        return;
    };
    assert_eq!(ended.code, Some(1), "{report}");
    assert!(report.contains("the bytes are in place: FAILED\n\n    broken: "), "{report}");
    assert!(report.contains("its write is in place: FAILED"), "{report}");
}

#[test]
fn a_listener_that_refuses_is_explained_and_no_report_is_overwritten() {
    let Some((ended, report)) = qualify("refused", &[("FANRAIL_SECRET", "other")]) else { return };
    assert_eq!(ended.code, Some(1));
    assert!(report.contains("FAIL  peer") && report.contains("secret differs"), "{report}");

    let path = scratch("earlier");
    fs::write(&path, "mine").unwrap();
    let ended = run(fanrail("qualify", "--connect 127.0.0.1:1 --report").arg(&path));
    assert!(ended.code == Some(1) && ended.stderr.contains("exists"), "{}", ended.stderr);
    assert_eq!(fs::read_to_string(&path).unwrap(), "mine");
    fs::remove_file(path).unwrap();
}
