//! `fanrail top`, through a pipe and in a real terminal.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use fanrail::{Access, Device, Engine, Layout};
use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fanrail");
const NAME: &str = "a\"b\n\x1b[2J\x1b]0;x\x07";
const SHOWN: &str = r#"a"b\n\u{1b}[2J\u{1b}]0;x\u{7}"#;

/// One that has written to itself.
fn engine(metrics: &str) -> Engine {
    let builder = Engine::builder().provider("tcp").pin(false).name(NAME);
    let engine = builder.listen("127.0.0.1:0").metrics(metrics).build().unwrap();
    let memory = engine.alloc(Device::Host, 2).unwrap();
    memory.publish("kv", Access::Write).unwrap();
    let peer = engine.connect(engine.address()).unwrap();
    let write = peer.write(&memory, &peer.region("kv").unwrap(), Layout::range(0, 1, 1));
    write.submit().unwrap().wait().unwrap();
    engine
}

/// Serves as an engine with 32 NICs would. Each carries 80 Gbps, but NIC 20 a quarter of that.
fn serve_a_p5() -> String {
    let mut metrics = serde_json::to_value(engine("off").metrics().unwrap()).unwrap();
    let nic = metrics["nics"][0].clone();
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (second, stream) in (1u64..).zip(socket.incoming().flatten()) {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = lines.next().unwrap_or_default();
            lines.find(String::is_empty);
            let describe = |index: u64| {
                let (mut nic, slowness) = (nic.clone(), if index == 20 { 4 } else { 1 });
                (nic["name"], nic["gbps"]) = (json!(format!("rdmap{}s0", 170 + index)), json!(100));
                nic["traffic"]["written_bytes"] = json!(second * 10_000_000_000 / slowness);
                nic["traffic"]["latency"] = json!({
                    "sum": (second * slowness) as f64 / 10.0,
                    "buckets": [{"bound": 128e-6, "count": second * 1000}],
                });
                nic
            };
            metrics["uptime"] = json!(second);
            metrics["nics"] = (0..32).map(describe).collect::<Value>();
            let idle = json!({"transfers": [], "tickets": [], "is_stale": false});
            let body = if request.contains("/metrics.json") { &metrics } else { &idle };
            let _ = (&stream).write_all(format!("HTTP/1.1 200 OK\r\n\r\n{body}").as_bytes());
        }
    });
    address
}

fn top(arguments: &[&str]) -> (bool, String) {
    let Output { status, stdout, stderr } =
        Command::new(PROGRAM).args(["top", "--interval", "0.01"]).args(arguments).output().unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

fn row<'a>(text: &'a str, word: &str) -> Vec<&'a str> {
    let line = text.lines().find(|line| line.contains(word));
    line.unwrap_or_else(|| panic!("no {word:?} in:\n{text}")).split_whitespace().collect()
}

#[test]
fn a_pipe_gets_plain_reports() {
    let engine = engine("127.0.0.1:0");
    let ticket = engine.peers()[0].ticket().unwrap();
    let port = engine.metrics_on().unwrap().to_string();
    let (has_worked, text) = top(&[&format!(" http://{port}/metrics")]);
    assert!(has_worked && !text.contains(|it: char| it.is_control() && it != '\n'), "{text}");
    let waiting = row(&text, &ticket.id().to_string());
    assert_eq!([waiting[0], waiting[1], waiting[3]], ["ticket", SHOWN, "peer"]);
    assert_eq!(text.matches("FAILOVERS").count(), 1);

    let (_, text) = top(&[&port, &serve_a_p5(), "--count", "2"]);
    assert_eq!(text.matches("2 engines  tcp  33 NICs").count(), 2, "{text}");
    assert_eq!(row(&text, "rdmap189s0")[2..4], ["ok", "80.0"]);
    assert_eq!(row(&text, "rdmap190s0")[2..4], ["lags", "20.0"]);
}

#[test]
fn a_wrong_target_is_named() {
    let engine = engine("127.0.0.1:0");
    let (listener, metrics) = (engine.listening_on().unwrap(), engine.metrics_on().unwrap());
    let refusal = |target: String| Some(top(&[&target])).filter(|it| !it.0).unwrap().1;
    assert!(refusal(listener.to_string()).contains("not its `listen` port"));
    assert!(refusal("9400".into()).contains("HOST:PORT"));
    engine.close();
    assert!(refusal(metrics.to_string()).contains(&format!("no metrics from {metrics}")));
}

#[test]
fn a_port_that_takes_connections_and_does_not_answer_is_named_and_waited_for_once() {
    // An address of its own, so that the neighbouring ports are free.
    let _engine = engine("127.7.7.8:19400");
    let frozen = TcpListener::bind("127.7.7.8:19401").unwrap();
    frozen.set_nonblocking(true).unwrap();
    let (has_worked, text) = top(&["127.7.7.8:19400-19403", "--count", "20"]);
    assert!(!has_worked && text.contains("1 engine did not answer"), "{text}");
    assert_eq!(text.matches("no metrics from").count(), 20, "{text}");
    assert_eq!(text.matches("127.7.7.8:19401: it takes connections and does not").count(), 20);
    assert_eq!(text.matches("FAILOVERS").count(), 20);
    assert!(frozen.incoming().map_while(Result::ok).count() < 20, "every report waited for it");
}

/// A tmux server of the test's own, with one shell.
struct Terminal(String);

impl Terminal {
    fn open(name: &str) -> Option<Self> {
        if Command::new("tmux").arg("-V").output().is_err() {
            let why = "the tests of `top` in a terminal need tmux";
            assert!(
                std::env::var_os("FANRAIL_TEST_NO_SKIP").is_none_or(|it| it.is_empty()),
                "{why}"
            );
            // Unlike `eprintln!`, this is not captured by the test harness.
            let _ = std::io::stderr().write_all(format!("skipped: {why}\n").as_bytes());
            return None;
        }
        let terminal = Self(format!("fanrail-{name}-{}", std::process::id()));
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "timeout --foreground -s KILL 600 sh",
        ]);
        Some(terminal)
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("tmux");
        let output = command.args(["-f", "/dev/null", "-L", &self.0]).args(arguments).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    /// Afterwards the shell says how it ended, and whether the terminal's modes are as before.
    fn start_top(&self, target: &str) {
        let run =
            format!("sh -c 'echo pid=$$; exec \"$0\" top --interval 0.05 {target}' '{PROGRAM}'");
        let check = r#"echo "status=$? $(test "$modes" = "$(stty -g)" && echo same) modes""#;
        self.tmux(&["send-keys", &format!("clear; modes=$(stty -g); {run}; {check}"), "Enter"]);
    }

    #[track_caller]
    fn await_screen(&self, is_it: impl Fn(&str) -> bool) -> String {
        let started = Instant::now();
        loop {
            let screen = self.tmux(&["capture-pane", "-p"]);
            if is_it(&screen) {
                return screen;
            }
            assert!(started.elapsed() < Duration::from_secs(60), "it stays at:\n{screen}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    #[track_caller]
    fn await_restored(&self) {
        self.await_screen(|it| it.contains("status=0 same modes") && !it.contains("q quit"));
        let flags = self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}"]);
        assert_eq!(flags, "0 1 1\n");
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn thirty_two_nics_fit_the_screen_as_it_changes() {
    let Some(terminal) = Terminal::open("fit") else { return };
    terminal.start_top(&serve_a_p5());
    let has_all = |screen: &str| (170..202).all(|it| screen.contains(&format!("rdmap{it}s0")));
    let screen = terminal.await_screen(|it| has_all(it) && it.contains("q quit"));
    assert_eq!(screen.matches("lags").count(), 1, "{screen}");

    terminal.tmux(&["resize-window", "-x", "140", "-y", "50"]);
    terminal.await_screen(|it| has_all(it) && it.contains("FAILOVERS") && it.contains(SHOWN));
    terminal.tmux(&["resize-window", "-x", "2", "-y", "2"]);
    terminal.tmux(&["resize-window", "-x", "40", "-y", "10"]);
    terminal.await_screen(|it| it.contains("and 28 more"));
    terminal.tmux(&["resize-window", "-x", "80", "-y", "24"]);
    terminal.tmux(&["send-keys", "p"]);
    terminal.await_screen(|it| it.contains("PEER") && !it.contains("rdmap"));
    terminal.tmux(&["send-keys", "q"]);
    terminal.await_restored();
}

#[test]
fn it_outlives_its_engine_and_every_way_out_restores_the_terminal() {
    let Some(terminal) = Terminal::open("outlive") else { return };
    // An address of its own, so that nothing else takes the port meanwhile.
    let first = engine("127.7.7.7:0");
    let port = first.metrics_on().unwrap().to_string();
    terminal.start_top(&port);
    terminal.await_screen(|it| it.contains("STATE"));
    drop(first);
    terminal.await_screen(|it| it.contains("no metrics from") && !it.contains("STATE"));
    let _second = engine(&port);
    terminal.await_screen(|it| it.contains("STATE") && !it.contains("no metrics from"));
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.await_restored();

    terminal.start_top(&port);
    terminal.await_screen(|it| it.contains("STATE"));
    let hidden = terminal.tmux(&["capture-pane", "-p", "-a"]);
    let pid = hidden.lines().find_map(|line| line.strip_prefix("pid=")?.trim().parse().ok());
    let pid = pid.and_then(rustix::process::Pid::from_raw).expect(&hidden);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    terminal.await_restored();
}
