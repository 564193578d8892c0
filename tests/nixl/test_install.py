"""`fanrail nixl`, on a copy of the installed NIXL."""

import importlib.util
import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest
from support import ROOT

import fanrail
from fanrail._nixl import _install

LIBRARIES = ".nixl_cu12.mesonpy.libs"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Its files are links, so the copy is quick."""
    site = tmp_path / "a site"
    shutil.copytree(
        pathlib.Path(importlib.util.find_spec("nixl_cu12").origin).parents[1],
        site,
        copy_function=os.symlink,
    )
    monkeypatch.delenv("NIXL_PLUGIN_DIR")
    monkeypatch.setenv("PYTHONPATH", f"{site}:{os.environ['PYTHONPATH']}")
    return site


def run(*arguments, status=0):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=90, check=False
    )
    assert done.returncode == status, done
    return done.stdout + done.stderr


def nixl(*arguments, status=0):
    return run("-m", "fanrail", "nixl", *arguments, status=status)


def doctors_finding(status):
    lines = run("-m", "fanrail", "doctor", "--provider", "tcp", "--json", status=status)
    checks = json.loads(lines.splitlines()[0])["checks"]
    return next(f"{it['status']}: {it['detail']}" for it in checks if it["name"] == "nixl")


def listing(site):
    return {it.name: it.resolve() for it in (site / LIBRARIES / "plugins").iterdir()}


def test_it_is_installed_checked_and_removed_without_a_trace(site, monkeypatch):
    before = listing(site)
    assert "is not installed" in nixl("check", status=1)
    with monkeypatch.context() as no_network:
        no_network.setenv("FANRAIL_LIBFABRIC", "/no/such/libfabric.so")
        assert "installed FANRAIL" in nixl("install")
        assert "/no/such/libfabric.so" in nixl("check", status=1)
    assert before.items() < listing(site).items()
    assert "FANRAIL has moved bytes" in nixl("check")
    assert "removed FANRAIL" in nixl("remove")
    assert listing(site) == before


def test_nixls_own_back_end_is_replaced_only_when_asked_and_comes_back(site):
    before = listing(site)
    assert "--replace" in nixl("install", "--name", "UCX", status=1)
    assert "is not installed as UCX" in nixl("remove", "--name", "UCX")
    assert listing(site) == before
    for _ in range(2):
        nixl("install", "--name", " ucx", "--replace")
    assert "UCX has moved bytes" in nixl("check")
    nixl("remove")
    assert listing(site) == before


def test_after_nixl_has_changed_the_back_end_refuses_to_load_until_it_is_installed_again(site):
    nixl("install")
    library = site / LIBRARIES / "libnixl.so"
    changed = library.read_bytes() + b"another build"
    library.unlink()
    library.write_bytes(changed)
    assert "NIXL has changed since FANRAIL was installed" in nixl("check", status=1)
    assert doctors_finding(1).startswith("fail: in nixl_cu12, NIXL has changed")
    bindings = next(site.glob("nixl_cu12/_bindings*.so"))
    trial = _install.PLUGIN.with_name("_trial.py")
    assert "has not been tried with" in run("-I", trial, "transfer", bindings, "FANRAIL", status=1)
    nixl("install")
    nixl("check")
    assert doctors_finding(0) == "pass: installed as FANRAIL in nixl_cu12"


def test_an_agent_outlives_the_removal_of_its_link(site):
    nixl("install"), nixl("install", "--name", "OTHER")
    program = f"""
import os, sys
sys.path[:0] = {[str(ROOT / "tests/nixl"), str(ROOT / "ffi/python/tests")]!r}
from agents import Node, pair
first, second = pair()
os.remove({str(site / LIBRARIES / "plugins/libplugin_FANRAIL.so")!r})
Node(backend="OTHER")
first.move("WRITE")
assert (first.pool == second.pool).all()
"""
    run("-c", program)


OTHER_LAYOUTS = {
    "order": (
        "    virtual Status check(",
        "    virtual void added() {}\n    virtual Status check(",
    ),
    "options": ("    Text notification;", "    long added;\n    Text notification;"),
    "fields": ("    Text name;", "    long added[4] = {1, 2, 3, 4};\n    Text name;"),
}


@pytest.mark.parametrize("change", OTHER_LAYOUTS)
def test_a_layout_that_differs_is_refused(change, tmp_path, monkeypatch):
    """Changing our declarations has the same effect as a change in NIXL."""
    folder = shutil.copytree(ROOT / "ffi/nixl/plugin", tmp_path / "_nixl")
    header, plugin = folder / "nixl.hpp", folder / "libplugin.so"
    header.write_text(header.read_text().replace(*OTHER_LAYOUTS[change]))
    (folder / "libfanrail_nixl.so").symlink_to(_install.PLUGIN.with_name("libfanrail_nixl.so"))
    compiler = [os.environ.get("CXX", "c++"), "-std=c++2a", "-shared", "-fPIC"]
    subprocess.run([*compiler, "-o", plugin, folder / "plugin.cpp", "-ldl"], check=True)
    monkeypatch.setattr(_install, "PLUGIN", plugin)
    monkeypatch.setenv("NIXL_PLUGIN_DIR", str(tmp_path / "plugins"))
    with pytest.raises(_install.Refusal, match="this NIXL does not fit the back end"):
        _install.find()[0].install("FANRAIL", may_replace=False)
    assert not (tmp_path / "plugins").exists()


def test_a_bad_name_and_a_missing_nixl_are_named(monkeypatch):
    assert "is not a name" in nixl("install", "--name", "../x", status=2)
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(fanrail.__file__).parents[1]))
    assert "has no NIXL" in run("-S", "-m", "fanrail", "nixl", "install", status=1)
