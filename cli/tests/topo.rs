//! `fanrail topo`, run as a user runs it.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

/// A GPU and two NICs under a switch on one socket, and a lone GPU on the other.
const LOPSIDED: &str = r#"<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0"><object type="Machine" cpuset="0xff">
  <object type="Package" cpuset="0x33">
    <object type="NUMANode" os_index="0" cpuset="0x33"/>
    <object type="Bridge"><object type="Bridge" pci_busid="0000:10:00.0">
      <object type="Bridge" pci_busid="0000:11:00.0">
        <object type="Bridge" pci_busid="0000:12:00.0">
          <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0200 [1d0f:efa1]"/>
          <object type="PCIDev" pci_busid="0000:13:00.1" pci_type="0200 [1d0f:efa1]"/>
        </object>
        <object type="Bridge" pci_busid="0000:12:01.0">
          <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0302 [10de:2330]"
                  pci_link_speed="63.015385"/>
        </object>
      </object>
    </object></object>
  </object>
  <object type="Package" cpuset="0xcc">
    <object type="NUMANode" os_index="1" cpuset="0xcc"/>
    <object type="Bridge">
      <object type="PCIDev" pci_busid="0000:a0:00.0" pci_type="0302 [10de:2330]"/>
    </object>
  </object>
</object></topology>"#;

fn topo() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fanrail"));
    command.arg("topo");
    command
}

fn file(name: &str, text: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, text).unwrap();
    path
}

fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn workers(command: &mut Command) -> Vec<Value> {
    let report: Value = serde_json::from_str(&stdout(command.arg("--json"))).unwrap();
    report["workers"].as_array().unwrap().clone()
}

#[test]
fn the_tree_shows_nodes_switches_devices_and_workers() {
    let expected = "\
Machine: 2 GPUs, 2 RDMA NICs
├─ NUMA node 0: CPUs 0-1,4-5
│  └─ PCIe switch 0000:11:00.0
│     ├─ GPU 0000:14:00.0  PCIe 504 Gbps
│     ├─ NIC 0000:13:00.0
│     └─ NIC 0000:13:00.1
└─ NUMA node 1: CPUs 2-3,6-7
   └─ GPU 0000:a0:00.0

Workers
├─ 0: GPU 0000:14:00.0  CPU 1    NICs 0000:13:00.0 0000:13:00.1
└─ 1: GPU 0000:a0:00.0  CPU 3    NICs 0000:13:00.1  (across NUMA nodes)
";
    assert_eq!(stdout(topo().arg("--xml").arg(file("tree.xml", LOPSIDED))), expected);
}

#[test]
fn json_names_each_workers_gpu_nics_node_and_cpu() {
    let nics = ["0000:13:00.0", "0000:13:00.1"];
    assert_eq!(
        workers(topo().arg("--xml").arg(file("gpus.xml", LOPSIDED)))[0],
        json!({"gpu": "0000:14:00.0", "nics": nics, "numa": 0, "cpu": 1})
    );
    let bare = file("bare.xml", &LOPSIDED.replace("PCIDev", "Misc"));
    assert_eq!(
        workers(topo().arg("--xml").arg(bare)),
        [json!({"gpu": null, "nics": [], "numa": null, "cpu": 2})]
    );
}

#[test]
fn this_machine_has_a_worker() {
    assert!(workers(&mut topo())[0]["cpu"].is_u64());
}

#[test]
fn hwloc_runs_no_gpu_component() {
    let output = topo().env("HWLOC_COMPONENTS_VERBOSE", "1").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let enabled = log.lines().find(|line| line.contains("Final list of enabled")).unwrap();
    let names: Vec<_> = enabled.split([' ', ',', '(']).collect();
    assert!(names.contains(&"linux"), "{enabled}");
    for name in ["cuda", "nvml", "opencl", "gl", "x86"] {
        assert!(!names.contains(&name), "{enabled}");
    }
}

#[test]
fn a_bad_file_is_one_line_and_exit_code_1() {
    let cut = file("cut.xml", &LOPSIDED[..LOPSIDED.len() / 2]);
    let cases = [(cut.with_file_name("absent.xml"), "cannot read"), (cut, "not an hwloc topology")];
    for (path, reason) in cases {
        let output = topo().arg("--xml").arg(&path).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(output.stdout.is_empty());
        assert!(message.starts_with("fanrail: ") && message.lines().count() == 1, "{message}");
        assert!(message.contains(reason) && message.contains(path.to_str().unwrap()), "{message}");
    }
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = topo().stdout(writer).output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

/// For each dump, the workers of NUMA node 0, of node 1 and of no node, as `GPU NIC NIC, ...`. A
/// device is its bus, or `bus:slot`; `-` is no GPU.
const EC2: [(&str, [&str; 3]); 8] = [
    (
        "p5.48xl",
        [
            "53 4f 50 51 52, 64 60 61 62 63, 75 71 72 73 74, 86 82 83 84 85",
            "97 93 94 95 96, a8 a4 a5 a6 a7, b9 b5 b6 b7 b8, ca c6 c7 c8 c9",
            "",
        ],
    ),
    (
        "p5en.48xl",
        ["59 55 56, 5a 57 58, 72 6e 6f, 73 70 71", "8b 87 88, 8c 89 8a, a4 a0 a1, a5 a2 a3", ""],
    ),
    ("p6-b200.48xl", ["51 4f, 52 50, 62 60, 63 61", "75 71, 76 72, 86 84, 87 85", ""]),
    (
        "p4d.24xl",
        [
            "10:1c 10:1b, 10:1d 10:1b, 20:1c 20:1b, 20:1d 20:1b",
            "90:1c 90:1b, 90:1d 90:1b, a0:1c a0:1b, a0:1d a0:1b",
            "",
        ],
    ),
    ("g6.48xl", ["9f 96, a1 96, a3 96, a5 96", "ae 96, b0 96, b2 96, b4 96", ""]),
    ("g5.48xl", ["", "", FLAT_BUS]),
    ("p3dn.24xl", ["", "", FLAT_BUS]),
    ("c5n.18xl", ["", "", "- 00:1f"]),
];
const FLAT_BUS: &str = "00:16 00:15, 00:17 00:15, 00:18 00:15, 00:19 00:15, \
                        00:1a 00:15, 00:1b 00:15, 00:1c 00:15, 00:1d 00:15";

fn expected_worker(group: &str, numa: Option<u32>) -> Value {
    let mut devices = group.split(' ').map(|device| match device {
        "-" => None,
        _ if device.contains(':') => Some(format!("0000:{device}.0")),
        _ => Some(format!("0000:{device}:00.0")),
    });
    let gpu = devices.next().unwrap();
    json!({"gpu": gpu, "nics": devices.collect::<Vec<_>>(), "numa": numa})
}

/// The dumps are `test/unit/utils/libfabric/topo/*.xml` in github.com/ai-dynamo/nixl.
#[test]
fn real_ec2_machines_give_the_known_groups() {
    let Some(folder) = std::env::var_os("FANRAIL_TEST_TOPOLOGIES") else {
        // The harness hides `eprintln!` from a test that passes.
        let note = "skipped: FANRAIL_TEST_TOPOLOGIES does not name a folder of EC2 hwloc dumps\n";
        return std::io::stderr().write_all(note.as_bytes()).unwrap();
    };
    for (name, nodes) in EC2 {
        let expected: Vec<_> = (nodes.into_iter().zip([Some(0), Some(1), None]))
            .flat_map(|(node, numa)| {
                node.split_terminator(", ").map(move |g| expected_worker(g, numa))
            })
            .collect();
        let dump = Path::new(&folder).join(format!("{name}-topo.xml"));
        let mut found = workers(topo().arg("--xml").arg(dump));
        let cpus: BTreeSet<_> = (found.iter_mut())
            .map(|worker| worker.as_object_mut().unwrap().remove("cpu").unwrap().as_u64())
            .collect();
        assert_eq!(found, expected, "{name}");
        assert_eq!(cpus.len(), found.len(), "{name}");
    }
}
