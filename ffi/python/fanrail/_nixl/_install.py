"""Finds each installed NIXL, and links our plug-in into its folder of plug-ins."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

OWN_NAME = "FANRAIL"
PLUGIN = pathlib.Path(__file__).with_name("libplugin.so")

#: As in ffi/nixl/src/acceptance.rs.
_LAYOUT = 1
_MARK = "fanrail-accepts-"

#: The packages that have NIXL's libraries. `nixl` itself usually only chooses among the others.
_PACKAGES = "nixl_cu12", "nixl_cu13", "nixl_rocm", "nixl"

_TRIAL_LIMIT_S = 60


class Refusal(Exception):
    """Its text says what is wrong, and what to do."""


def _is_ours(link: pathlib.Path) -> bool:
    """Even if it leads to a fanrail that has been moved or uninstalled."""
    return link.is_symlink() and link.readlink().parts[-2:] == PLUGIN.parts[-2:]


def _original(link: pathlib.Path) -> pathlib.Path:
    """Where NIXL's own plug-in is kept while ours has its name."""
    return link.with_name(f"{link.name}.original")


def _run_trial(mode: str, *arguments: object, variables: Mapping[str, str]) -> str:
    script = pathlib.Path(__file__).with_name("_trial.py")
    command = [sys.executable, "-I", str(script), mode, *map(str, arguments)]
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **variables, "NIXL_TRIAL_PATH": os.pathsep.join(sys.path)},
            capture_output=True,
            errors="replace",
            timeout=_TRIAL_LIMIT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"a trial did not end in {_TRIAL_LIMIT_S} s") from None
    if done.returncode < 0:
        raise Refusal(f"a trial crashed with {signal.Signals(-done.returncode).name}")
    if done.returncode > 0:
        lines = done.stderr.strip().splitlines() or [f"a trial exited with {done.returncode}"]
        # NIXL's own lines, and the exception that follows them, only repeat a status.
        causes = [
            it.removeprefix("fanrail: error: ") for it in lines if it.startswith("fanrail: e")
        ]
        raise Refusal(causes[0] if causes else lines[-1])
    return done.stdout.rstrip("\n").rpartition("\n")[2]


@dataclass(frozen=True)
class Nixl:
    """One build of NIXL."""

    package: str
    bindings: pathlib.Path
    library: pathlib.Path

    @property
    def folder(self) -> pathlib.Path:
        """Where it looks for plug-ins."""
        return pathlib.Path(os.environ.get("NIXL_PLUGIN_DIR") or self.library.with_name("plugins"))

    def link(self, name: str) -> pathlib.Path:
        return self.folder / f"libplugin_{name}.so"

    def names(self) -> list[str]:
        """The names under which our back end is installed."""
        links = filter(_is_ours, sorted(self.folder.glob("libplugin_*.so")))
        return [it.stem.removeprefix("libplugin_") for it in links]

    def _mark(self) -> str:
        """The plug-in loads only if a file of this name lies beside its link."""
        return f"{_MARK}{_LAYOUT}-{hashlib.sha256(self.library.read_bytes()).hexdigest()}"

    def try_layout(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, self._mark()).touch()
            pathlib.Path(folder, self.link(OWN_NAME).name).symlink_to(PLUGIN)
            try:
                variables = {"NIXL_PLUGIN_DIR": folder, "NIXL_TELEMETRY_ENABLE": "n"}
                _run_trial("layout", self.bindings, self.library, variables=variables)
            except Refusal as why:
                raise Refusal(
                    f"this NIXL does not fit the back end: {why}. NIXL 1.0 to 1.5 do. For a later "
                    "one, upgrade fanrail"
                ) from None

    def try_transfer(self, name: str) -> None:
        """Moves bytes between two agents, with the `FANRAIL_*` variables as they are."""
        _run_trial("transfer", self.bindings, name, variables={})

    def install(self, name: str, *, may_replace: bool) -> None:
        if not PLUGIN.exists():
            raise Refusal("this build of fanrail lacks the back end. Build it with `make wheel`")
        link = self.link(name)
        is_taken = os.path.lexists(link) and not _is_ours(link)
        if is_taken and not may_replace:
            raise Refusal(
                f"{str(link)!r} is NIXL's own. With --replace, it is set aside until "
                "`fanrail nixl remove`"
            )
        self.try_layout()
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / self._mark()).touch()
        # A relative link survives a move of the whole environment.
        target = os.path.relpath(PLUGIN.resolve(), self.folder.resolve())
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            new = pathlib.Path(scratch, "link")
            new.symlink_to(target)
            if is_taken:
                link.replace(_original(link))
            new.replace(link)

    def remove(self, name: str) -> None:
        link = self.link(name)
        if _original(link).exists():
            _original(link).replace(link)
        else:
            link.unlink()
        if not self.names():
            for mark in self.folder.glob(f"{_MARK}*"):
                mark.unlink()

    def fault(self, name: str) -> str | None:
        """Why NIXL cannot load what is installed under this name, as far as the files tell."""
        link = self.link(name)
        if not link.exists():
            return f"{name} leads to a fanrail that is gone"
        if link.resolve() != PLUGIN.resolve():
            return f"{name} leads to another fanrail, at {str(link.resolve().parents[1])!r}"
        if not (self.folder / self._mark()).exists():
            return f"NIXL has changed since {name} was installed"
        return None


def find() -> list[Nixl]:
    """Imports none of them, since some import PyTorch."""
    found = []
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        for folder in map(pathlib.Path, (spec and spec.submodule_search_locations) or ()):
            for bindings in folder.glob("_bindings.*so"):
                library = folder.with_name(f".{package}.mesonpy.libs") / "libnixl.so"
                if not library.exists():
                    # It was built from source, and links its library from elsewhere.
                    library = pathlib.Path(_run_trial("locate", bindings, variables={}))
                found.append(Nixl(package, bindings, library))
    return found
