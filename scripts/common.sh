# Paths and helpers for the scripts in this directory, which set $root and then source this.
# shellcheck shell=sh disable=SC2034 # The variables are for those scripts.

build=${root:?}/build
soft_efa=$build/soft-efa/libsoft-efa.so
libfabric=$build/libfabric/lib/libfabric.so.1
# Exists, and holds the reason, when set-up had to leave soft-efa out.
soft_efa_skipped=$build/soft-efa.skipped
guests=$build/verbs-guests
manylinux=$build/manylinux
# Every release from 2.3 on that conda-forge has, and the one of them that CI tries.
libfabric_releases='2.3 2.4 2.5 2.6'
old_libfabric_release=2.4
# The oldest and the newest NIXL that the back end is tested with.
nixl_releases='1.0.0 1.5.2'
newest_nixl=$build/nixl/${nixl_releases##* }

say() {
	printf 'fanrail: %s\n' "$*" >&2
}

die() {
	say "$@"
	exit 1
}

have() {
	command -v "$1" >/dev/null 2>&1
}

# example LANGUAGE PAGE [N] prints the first, or the Nth, block of that language in a Markdown page.
example() {
	awk -v fence="\`\`\`$1" -v wanted="${3:-1}" '$0 == fence && ++seen == wanted { is_in = 1; next }
		is_in && /^```/ { exit } is_in; END { exit !is_in }' "$2"
}

# libfabric_of X.Y
libfabric_of() {
	echo "$build/libfabric-$1/lib/libfabric.so.1"
}

have_soft_efa() {
	[ -e "$soft_efa" ] && [ -e "$libfabric" ]
}

# have_manylinux ARCH
have_manylinux() {
	[ -e "$manylinux/$1/hwloc/lib/pkgconfig/hwloc.pc" ]
}

# wheels_of ARCH prints the folder of its release wheel.
wheels_of() {
	if [ "$1" = "$(uname -m)" ]; then echo "$root/target/wheels"; else echo "$root/target/wheels/$1"; fi
}

# Set-up leaves a toolchain in build/rust only where the one on PATH will not do.
use_local_rust() {
	if [ -x "$build/rust/bin/cargo" ]; then
		PATH=$build/rust/bin:$PATH
	fi
}

# Most tests spend their time waiting for timers.
use_many_test_threads() {
	export RUST_TEST_THREADS="${RUST_TEST_THREADS:-$(($(nproc) < 4 ? 4 : $(nproc)))}"
}
