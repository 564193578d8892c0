#!/bin/sh
# Builds the Python wheel. The repair step tags it with the oldest glibc that will do. It also adds
# renamed copies of hwloc and its libudev, unless release-wheel.sh has had hwloc linked in.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
cd "$root"
use_local_rust
PATH=$build/venv/bin:$PATH

release='' out=target/wheels
while [ $# -gt 0 ]; do
	case $1 in
	--release) release=$1 ;;
	--out) out=${2:?--out takes a folder} && shift ;;
	*) die "usage: scripts/wheel.sh [--release] [--out FOLDER]" ;;
	esac
	shift
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
scripts/build-nixl-plugin.sh ${release:+"$release"}
MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1 maturin build ${release:+"$release"} --strip --auditwheel skip \
	--compatibility linux --compression-method stored --out "$scratch"
# maturin would repair only the module, and not the back end for NIXL.
auditwheel repair --wheel-dir "$out" "$scratch"/*.whl 2>"$scratch/log" || die "$(cat "$scratch/log")"
say "$(tail -n 1 "$scratch/log")"
