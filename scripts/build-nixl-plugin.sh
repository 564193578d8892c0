#!/bin/sh
# Builds the two libraries of the back end for NIXL, in the Python package's folder. With --release
# they are optimised.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
cd "$root"
use_local_rust
out=ffi/python/fanrail/_nixl
case ${1:-} in
--release) profile=release folder=release ;;
'') profile=dev folder=debug ;;
*) die "usage: scripts/build-nixl-plugin.sh [--release]" ;;
esac

have "${CXX:-c++}" || die "the back end for NIXL needs a C++ compiler, such as g++"
# shellcheck disable=SC2086 # One word to a flag.
"${CXX:-c++}" -std=c++2a -O2 -Wall -Wextra -shared -fPIC -fvisibility=hidden -s ${PLUGIN_CXXFLAGS:-} \
	-o $out/libplugin.so ffi/nixl/plugin/plugin.cpp -ldl
cargo build --locked --profile $profile -p fanrail-nixl
"${STRIP:-strip}" -o $out/libfanrail_nixl.so "${CARGO_TARGET_DIR:-target}/${CARGO_BUILD_TARGET:-.}/$folder/libfanrail_nixl.so"
