"""The benchmark of tools/peers still runs on today's API. No test here judges a speed."""

import json
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(("layers", "depth"), [(1, 1), (5, 1), (5, 2)])
def test_the_benchmark_moves_and_verifies_its_pages(layers, depth):
    command = [sys.executable, ROOT / "tools/peers/peer_bench.py", "--json", "--no-netns"]
    command += ["--peer=fanrail-tcp", "--page-size=1K", "--pages=4", "--pool-size=40K"]
    command += [f"--layers={layers}", f"--depth={depth}", "--iters=3", "--seconds=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    row = json.loads(done.stdout)
    assert row["verified"]
    assert row["pages"] == 4 * layers
