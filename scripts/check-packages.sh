#!/bin/sh
# Installs the last commit in each way that the manual offers, outside the checkout, and moves pages
# with each.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
use_local_rust

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$root" source
ln -s "$build" source/build
url=file://$scratch/source
# Optimising would take most of the time, and changes nothing that is checked here.
export CARGO_TARGET_DIR="$root/target/packages" CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off
export FANRAIL_PROVIDER=tcp MAKEFLAGS=

say "cargo package"
(cd source && cargo package --quiet --locked -p fanrail)

say "the crate as a git dependency"
cargo new --quiet --vcs none user
example rust source/docs/rust.md >user/src/main.rs
(cd user && cargo add --quiet fanrail --git "$url" && cargo run --quiet) >printed
example text source/docs/rust.md | diff - printed

# bench PROGRAM... moves pages between two processes.
bench() {
	"$@" bench --page-size 8K --pool 8M --pages 64 --seconds 0.1 --json | grep '"verified":true'
}

say "cargo install"
cargo install --quiet --locked --root installed --git "$url" fanrail-cli
bench installed/bin/fanrail

example python source/docs/python.md >hand_over.py
# install_and_run NAME REQUIREMENT
install_and_run() {
	say "pip install: $1"
	python3 -m venv "$1"
	"$1/bin/pip" install --quiet --disable-pip-version-check numpy "$2"
	"$1/bin/python" hand_over.py
	bench "$1/bin/fanrail"
	bench "$1/bin/python" -m fanrail
	"$1/bin/fanrail" doctor >/dev/null
	mkdir "$1/plugins"
	for verb in install check; do
		PYTHONPATH=$newest_nixl NIXL_PLUGIN_DIR=$1/plugins "$1/bin/fanrail" nixl $verb
	done
}
source/scripts/wheel.sh --release --out "$scratch/wheels"
install_and_run wheel wheels/*.whl
install_and_run git "git+$url"

say "make install"
PREFIX=$scratch/prefix source/scripts/install-c.sh
cp -R source/ffi/c/examples examples
rm -rf source
cmake -S examples -B cmake -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build cmake >/dev/null
examples/run-pair.sh cmake/prefill_decode
say "every package works"
