#!/bin/sh
# Installs a debug wheel beside vLLM, in target/vllm, and runs real servers over it. The arguments go
# to pytest. If the first is --installed, it takes the python3 on PATH, with its own vLLM and fanrail.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
cd "$root"
out=$root/target/vllm

if [ "${1:-}" = --installed ]; then
	shift
	python=python3
else
	python=$out/venv/bin/python
	rm -rf "$out"
	scripts/wheel.sh --out "$out"
	"$build/vllm/env/bin/python" -m venv --system-site-packages --without-pip "$out/venv"
	"$python" -m pip install --quiet --disable-pip-version-check --no-index "$out"/*.whl
	export VLLM_TARGET_DEVICE=cpu
fi

# Otherwise vLLM posts usage statistics, asks the model hub, and aims a socket at a public server to
# learn its own address.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo no_proxy=127.0.0.1
export VLLM_CACHE_ROOT="$build/vllm/cache" HF_HOME="$build/vllm/cache"
export PYTHONPATH="$root/tests/vllm${PYTHONPATH:+:$PYTHONPATH}"

# Compiling its sources at every start would double the time that a server takes.
unset PYTHONDONTWRITEBYTECODE

set -- "$python" -m pytest -v -rs tests/vllm "$@"
isolate='unshare --map-root-user --net --pid --mount-proc --kill-child'
# Killed servers leave shared memory behind, so they get their own.
prepare='ip link set lo up && mount -t tmpfs tmpfs /dev/shm'
PATH=$PATH:/usr/sbin:/sbin
if $isolate sh -c "$prepare" 2>/dev/null; then
	# shellcheck disable=SC2086 # It is a command with its options.
	exec $isolate sh -c "$prepare"' && "$@"' sh "$@"
fi
say "namespaces are not available, so the servers use this machine's loopback"
exec "$@"
