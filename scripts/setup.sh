#!/bin/sh
# Installs whatever is missing, and is silent when nothing is. Apart from system packages, and a
# toolchain added to an existing rustup, everything goes in build/.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
. "$root/scripts/setup/install.sh"
. "$root/scripts/setup/rust.sh"
. "$root/scripts/setup/soft-efa.sh"
. "$root/scripts/setup/linters.sh"
. "$root/scripts/setup/python.sh"
. "$root/scripts/setup/nixl.sh"
. "$root/scripts/setup/servers.sh"
. "$root/scripts/setup/vllm.sh"
. "$root/scripts/setup/callers.sh"
. "$root/scripts/setup/verbs.sh"
. "$root/scripts/setup/manylinux.sh"

[ $# -gt 0 ] || set -- rust soft-efa
for part; do
	case $part in
	rust | soft-efa | libfabrics | old-libfabric | tools | c | python | nixl | vllm | callers | verbs | linters | kubernetes | prometheus) ;;
	manylinux-x86_64 | manylinux-aarch64 | wheel-runner-x86_64 | wheel-runner-aarch64) ;;
	*) die "usage: scripts/setup.sh [rust] [soft-efa] [libfabrics] [old-libfabric] [tools] [c] [python] [nixl] [vllm] [callers] [verbs] [linters] [kubernetes] [prometheus] [manylinux-ARCH] [wheel-runner-ARCH]   (default: rust soft-efa; ARCH is x86_64 or aarch64)" ;;
	esac
done
[ "$(uname -s)" = Linux ] || die "only Linux is supported"

mkdir -p "$build"
cd "$root"
require_packages cc make pkg-config hwloc udev ibverbs libfabric
for part; do
	case $part in
	rust) set_up_rust ;;
	soft-efa) set_up_soft_efa ;;
	libfabrics) set_up_libfabrics "$libfabric_releases" ;;
	old-libfabric) set_up_libfabrics "$old_libfabric_release" ;;
	tools) require_packages tmux iproute ;;
	c) require_packages c++ asan cmake ;;
	python) set_up_python ;;
	nixl) set_up_nixl ;;
	vllm) set_up_vllm ;;
	callers) set_up_callers ;;
	verbs) set_up_verbs ;;
	linters) set_up_linters ;;
	kubernetes) set_up_kubernetes ;;
	prometheus) set_up_prometheus ;;
	manylinux-*) set_up_manylinux "${part##*-}" ;;
	wheel-runner-*) set_up_wheel_runner "${part##*-}" ;;
	esac
done
