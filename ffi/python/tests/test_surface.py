"""Settings, errors, the stubs and the guide."""

import pathlib
import pickle
import re
import subprocess
import sys

import pytest
from support import ROOT, is_installed, source

import fanrail
from fanrail import Engine, InvalidArgumentError, Layout


def test_keywords_override_variables(monkeypatch):
    monkeypatch.setenv("FANRAIL_NICS", "3")
    monkeypatch.setenv("FANRAIL_WORKERS", "1")
    with Engine(nics=None) as engine:
        assert len(engine.info().workers[0].nics) == 3
    with Engine(nics=2, workers=2, pin=False, gpus=[], window="1M", grace=0.25) as engine:
        info = engine.info()
        assert (info.provider, info.fabric, engine.listening_on) == ("tcp", "tcp", None)
        assert [(it.gpu, it.cpu, len(it.nics)) for it in info.workers] == [(None, None, 1)] * 2
        assert pickle.loads(pickle.dumps(info)) == info
        assert engine.alloc("host", 8, workers=[0, 1]).size == 8
        with pytest.raises(InvalidArgumentError, match="no worker 2"):
            engine.alloc("host", 8, workers=[2])


@pytest.mark.efa
def test_an_engine_describes_its_efa_devices(engine):
    engine.alloc("host", 1)
    info = engine.info()
    assert (info.provider, info.fabric) == ("efa", "efa-direct")
    for nic in info.workers[0].nics:
        assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d", nic.pci)
        assert nic.gbps >= 25


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"windw": 1}, InvalidArgumentError, "no setting"),
        ({"grace": -1}, InvalidArgumentError, "grace"),
        ({"grace": float("nan")}, InvalidArgumentError, "grace"),
        ({"workers": 1.5}, InvalidArgumentError, "workers"),
        ({"secret": b""}, InvalidArgumentError, "empty"),
        ({"name": object()}, TypeError, "name"),
        ({"provider": "nonesuch"}, fanrail.UnavailableError, "nonesuch"),
    ],
)
def test_a_bad_setting_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        Engine(**settings)


def test_bad_arguments_are_refused(loop_engine, myself):
    region = loop_engine.alloc("host", 8)
    region.publish("small", "write")
    arguments = region, myself.region("small"), Layout.range(0, 4, 4)
    for error, call in [
        (InvalidArgumentError, lambda: loop_engine.alloc("cpu", 8)),
        (InvalidArgumentError, lambda: loop_engine.alloc("host", 0)),
        (MemoryError, lambda: loop_engine.alloc("host", 2**60)),
        (fanrail.UnavailableError, lambda: loop_engine.alloc("cuda:63", 8)),
        (TypeError, lambda: loop_engine.alloc("host", 8.0)),
        (fanrail.InvalidAddressError, lambda: loop_engine.connect(str(loop_engine.address)[:-3])),
        (fanrail.InvalidAddressError, lambda: fanrail.Address("nonsense")),
        (TypeError, lambda: loop_engine.connect(7400)),
        (InvalidArgumentError, lambda: loop_engine.recv_timeout(-1)),
        (InvalidArgumentError, lambda: loop_engine.recv_timeout(float("nan"))),
        (InvalidArgumentError, lambda: region.publish("other", "rw")),
        (fanrail.AlreadyExistsError, lambda: region.publish("other", "read")),
        (InvalidArgumentError, lambda: myself.write(*arguments, priority="high")),
        (fanrail.OutOfRangeError, lambda: myself.write(*arguments, ticket=-1)),
        (ValueError, lambda: myself.write(*arguments, and_=[arguments[:2]])),
        (TypeError, lambda: myself.write(region, region, arguments[2])),
        (InvalidArgumentError, lambda: myself.ticket(transfers=0)),
        (TypeError, lambda: myself.send("text")),
        (ValueError, lambda: myself.send(bytes(fanrail.limits.MESSAGE_BYTES + 1))),
        (InvalidArgumentError, lambda: fanrail.parse_size("many")),
        (TypeError, lambda: pickle.dumps(region)),
        (TypeError, fanrail.Region),
    ]:
        with pytest.raises(error):
            call()
    assert fanrail.parse_size("64k") == 65536


def test_every_cause_has_an_exception_that_pickles():
    enum = source("src/error.rs").partition("pub enum ErrorKind")[2].partition("\n}")[0]
    kinds = re.findall(r"^    (\w+),$", enum, re.MULTILINE)
    classes = {getattr(fanrail, f"{kind}Error") for kind in kinds}
    assert classes == set(fanrail.Error.__subclasses__())
    for cls in classes:
        copy = pickle.loads(pickle.dumps(cls("the message")))
        assert (type(copy), str(copy)) == (cls, "the message")


def test_every_limit_and_setting_of_the_engine_is_here():
    limits = re.findall(r"pub const (\w+)", source("src/limits.rs"))
    assert limits
    assert all(getattr(fanrail.limits, name) > 0 for name in limits)

    names = source("src/settings/mod.rs").partition("pub const NAMES")[2].partition("];")[0]
    stub = pathlib.Path(fanrail.__file__).with_name("_fanrail.pyi").read_text()
    typed = stub.partition("class _Settings")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+):", typed, re.MULTILINE) == re.findall(r'"(\w+)"', names)


@pytest.mark.skipif(not is_installed("mypy"), reason="checking the stubs needs mypy")
def test_the_stubs_match_the_module(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "fanrail._fanrail"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_stubs_have_the_modules_docstrings() -> None:
    source("tools/api/stub_docs.py")
    command = [sys.executable, ROOT / "tools/api/stub_docs.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def blocks(fence, guide):
    return re.findall(rf"```{fence}\n(.*?)```", source(f"docs/{guide}.md"), re.DOTALL)


def test_the_first_program_of_the_guide_prints_what_the_guide_says(tmp_path):
    (tmp_path / "hand_over.py").write_text(blocks("python", "python")[0])
    command = [sys.executable, tmp_path / "hand_over.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", blocks("text", "python")[0])


@pytest.mark.parametrize(("guide", "first"), [("python", 1), ("files", 0), ("services", 0)])
def test_the_examples_of_the_guide_run(guide, first):
    examples = blocks("python", guide)[first:]
    assert examples
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(examples)], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("guide", "fence"), [("files", "py"), ("kubernetes", "python")])
def test_the_examples_that_cannot_run_here_compile_and_use_real_names(guide, fence):
    [example] = blocks(fence, guide)
    compile(example, guide, "exec")
    assert set() < set(re.findall(r"fanrail\.(\w+)", example)) <= set(fanrail.__all__)
