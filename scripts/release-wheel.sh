#!/bin/sh
# Builds the wheel that is handed out, which runs on any glibc from 2.28 on. The argument is
# x86_64 or aarch64.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
arch=${1:?usage: scripts/release-wheel.sh x86_64|aarch64}
out=$(wheels_of "$arch")

if have_manylinux "$arch"; then
	tools=$manylinux/$arch/bin/$arch-conda-linux-gnu
	export RUSTC="$manylinux/$arch/bin/rustc" CARGO_BUILD_TARGET="$arch-unknown-linux-gnu"
	export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target}/manylinux"
	export "CARGO_TARGET_$(echo "$CARGO_BUILD_TARGET" | tr 'a-z-' 'A-Z_')_LINKER=$tools-gcc"
	export PKG_CONFIG_PATH='' PKG_CONFIG_LIBDIR="$manylinux/$arch/hwloc/lib/pkgconfig" PKG_CONFIG_ALLOW_CROSS=1
	export CXX="$tools-g++" STRIP="$tools-strip"
	# The systems of glibc 2.28 lack two functions of this compiler's C++ library. The plugin's copy
	# is hidden, and its strings and containers have the layout of NIXL's.
	export PLUGIN_CXXFLAGS='-static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections'
elif [ "$arch" = "$(uname -m)" ]; then
	say "this wheel will need this machine's glibc; one for glibc 2.28 needs apt, and micromamba, mamba or conda"
else
	die "a wheel for $arch needs apt, and micromamba, mamba or conda"
fi
# pip would refuse two wheels of one package.
rm -f "$out"/fanrail-*.whl
exec "$root/scripts/wheel.sh" --release --out "$out"
