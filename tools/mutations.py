#!/usr/bin/env python3
"""Removes each of the protocol's safeguards in turn, and fails unless the simulation notices.

It works on a copy of the checkout, in target/mutations. Arguments choose mutations by name.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "target/mutations"
SEEDS = os.environ.get("FANRAIL_TEST_SEEDS", "2000")


class Mutation(NamedTuple):
    file: str
    old: str
    new: str


MUTATIONS = {
    "register-while-closed": Mutation(
        "data/rotation.rs", "self.transport.prepare_rotation()", "true"
    ),
    "share-send-slots": Mutation(
        "io/send_slots.rs",
        "*count >= SLOTS_PER_DEST",
        "*count >= SLOTS_PER_DEST || self.slots.len() >= 1024",
    ),
    "admit-during-release": Mutation(
        "data/mod.rs", "self.regions.contains_key(&part.local)", "part.local.0 > 0"
    ),
    "never-send-void": Mutation(
        "data/chunks/lend.rs",
        "self.tell(remote, ChunkMessage::Done(ChunkKey::Loan(id), Verdict::Void));",
        "",
    ),
    "reuse-a-slot-before-its-fence": Mutation(
        "data/chunks/send.rs", "Err(_) if carried.is_dirty", "Err(_) if false && carried.is_dirty"
    ),
    "never-cancel-copies": Mutation("sim/copier.rs", "it.0 > net.now", "false"),
    "give-up-on-a-slow-owner": Mutation(
        "data/chunks/mod.rs", "halt == Halt::Asked || !is_present", "true"
    ),
    "never-take-slots-back": Mutation("data/chunks/relief.rs", "self.relieve(kind, now);", ""),
    "chunks-join-at-the-back": Mutation(
        "data/chunks/send.rs", "submitted_at: chunk.age", "submitted_at: now"
    ),
    "copies-without-priority": Mutation(
        "data/chunks/copies.rs", "priority, steps }", "priority: Priority::Bulk, steps }"
    ),
    "fail-void-chunks": Mutation(
        "data/chunks/cut.rs",
        "Verdict::Void => End::Again",
        'Verdict::Void => End::Failed(err!(PeerLost, "it took its ring back"))',
    ),
    "never-send-arrived": Mutation(
        "control/tickets.rs", "report.path == Path::Direct", "report.path == Path::Gds"
    ),
    "acknowledge-before-fence": Mutation(
        "control/session/exports.rs", "|announced| announced.fence_requested", "|_| 0"
    ),
    "never-send-closed": Mutation(
        "control/exports.rs", "session.send(&ControlMessage::Closed(worker, closed));", ""
    ),
    "reuse-a-fenced-number": Mutation("io/retired_numbers.rs", "state.numbers.insert(number);", ""),
    "judge-by-an-old-try": Mutation(
        "data/health.rs", "submission.submitted_at <= link.tried_at", "submission.submitted_at > 0"
    ),
    "count-a-stall-as-grace": Mutation(
        "data/finish.rs", "lateness > LEAST_STALL", "0 > LEAST_STALL"
    ),
    "count-rings-as-regions": Mutation("control/session/imports.rs", "most + 4 * WORKERS", "most"),
}


@contextmanager
def mutated(mutation: Mutation) -> Iterator[None]:
    path = COPY / "src/proto" / mutation.file
    original = path.read_text()
    if original.count(mutation.old) != 1:
        sys.exit(f"{mutation.file} no longer has {mutation.old!r} exactly once")
    path.write_text(original.replace(mutation.old, mutation.new))
    yield
    path.write_text(original)


def simulate() -> str | None:
    """Returns the simulation's complaint, or None if it has none."""
    command = ["cargo", "test", "--locked", "-pfanrail", "--lib", "--no-default-features", "sim::"]
    settings = {
        "FANRAIL_TEST_SEEDS": SEEDS,
        "CARGO_PROFILE_DEV_OPT_LEVEL": "1",
        "RUST_BACKTRACE": "0",
    }
    run = subprocess.run(
        command, cwd=COPY, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    if "test result" not in run.stdout:
        sys.exit(f"the code did not build:\n{run.stderr}")
    # A run that only misses a case of its coverage has found no fault.
    seeds = re.findall(r"seed \d+(?= failed)", run.stdout)
    failed = seeds + re.findall(r"(?:scenarios|outages)::\w+(?= \.\.\. FAILED)", run.stdout)
    complaint = re.search(r"panicked at .*\n(.*)", run.stdout)
    return f"{', '.join(failed)}: {complaint[1][:100]}" if failed and complaint else None


def main() -> int:
    for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[
        :-1
    ]:
        (COPY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, COPY / name)
    if complaint := simulate():
        sys.exit(f"the simulation fails with no mutation: {complaint}")
    missed = 0
    for name in sys.argv[1:] or MUTATIONS:
        with mutated(MUTATIONS[name]):
            complaint = simulate()
        missed += complaint is None
        print(f"{name}: {complaint or f'NOT NOTICED in {SEEDS} seeds'}", flush=True)
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
