#!/bin/sh
# Installs the C library, builds its users outside the tree, and runs them under AddressSanitizer.
# It installs the debug build, which `cargo test` has mostly compiled already.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Nothing lies where PREFIX says, which shows that the tree can be moved.
PROFILE=debug DESTDIR=$scratch/stage PREFIX=/opt/fanrail "$root/scripts/install-c.sh"
prefix=$scratch/stage/opt/fanrail
cp -R "$root/ffi/c/examples" "$root/ffi/c/tests" "$root/ffi/c/bench" .

say "checking the C library's symbols"
sed -n 's/^[a-z].*[ *]\(fanrail_[a-z_]*\)(.*/\1/p' "$prefix/include/fanrail.h" | sort >declared
nm -D --defined-only "$prefix/lib/libfanrail.so" | awk '{ print $3 }' | sort | diff declared - ||
	die "libfanrail.so does not export exactly the calls of fanrail.h"
nm -g --defined-only "$prefix/lib/libfanrail.a" | awk 'NF == 3 { print $3 }' | sort | diff declared - ||
	die "libfanrail.a does not export exactly the calls of fanrail.h"
while read -r call; do
	grep -qw "$call" tests/installed/*.c || die "no C test calls $call"
done <declared

say "building C and C++ programs against the install"
export PKG_CONFIG_PATH="$prefix/lib/pkgconfig"
flags="-g -fsanitize=address -Wall -Wextra -Wpedantic -Wconversion -Werror"
compile() {
	# shellcheck disable=SC2046,SC2086 # These are lists of flags.
	"${CC:-cc}" -std=c99 $flags $(pkg-config --cflags fanrail) "$@"
}
# A later field could hide in padding, which an older caller leaves uninitialised.
compile -Wpadded -fsyntax-only -x c "$prefix/include/fanrail.h"
# manual LANGUAGE prints the examples after the first of that language's guide, each as a function.
manual() {
	awk -v fence="\`\`\`$1" '$0 == fence && seen++ { print "void example" NR "(void) {"; is_in = 1; next }
		is_in && /^```/ { print "}"; is_in = 0 } is_in' "$root/docs/$1.md" | grep .
}
manual c >manual.c
manual cpp >manual.cpp
compile -Wno-unused-variable -fsyntax-only -include tests/manual.h manual.c
"${CXX:-c++}" -std=c++17 -I"$prefix/include" -fsyntax-only -include tests/manual.h manual.cpp
# shellcheck disable=SC2046 # These are lists of flags.
{
	compile examples/prefill_decode.c $(pkg-config --libs fanrail) -Wl,-rpath,"$prefix/lib" -o shared
	compile examples/epoll_loop.c $(pkg-config --libs fanrail) -Wl,-rpath,"$prefix/lib" -o epoll_loop
	compile tests/installed/*.c $(pkg-config --libs fanrail) -Wl,-rpath,"$prefix/lib" -o calls
	compile bench/pages.c $(pkg-config --libs fanrail) -Wl,-rpath,"$prefix/lib" -o pages
	compile examples/prefill_decode.c -l:libfanrail.a -Wl,--as-needed $(pkg-config --static --libs fanrail) -o static
}
objdump -p shared | grep -q 'NEEDED *libfanrail\.so\.1$' || die "the shared build does not name the soname"
! objdump -p static | grep -q 'NEEDED *libfanrail' || die "the static build needs the shared library"
# The flags of a calling make, such as a jobserver, are not meant for CMake's.
export MAKEFLAGS=
CXXFLAGS=$flags cmake -S tests/installed -B cmake -DCMAKE_PREFIX_PATH="$prefix" \
	-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON >/dev/null
cmake --build cmake --parallel 2 >/dev/null

say "running the first program of each guide, by the guide's commands"
for language in c cpp; do
	guide=$root/docs/$language.md
	example $language "$guide" >hand_over.$language
	example sh "$guide" 2 >commands
	LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} timeout 120 sh -e commands >printed
	example text "$guide" | diff - printed
done

# run_all [WRAPPER...]
run_all() {
	"$@" examples/run-pair.sh ./shared
	"$@" examples/run-pair.sh ./epoll_loop
	"$@" examples/run-pair.sh cmake/examples/prefill_decode
	"$@" timeout 120 ./calls
}

export LSAN_OPTIONS="suppressions=$scratch/leaks:print_suppressions=0"

say "running them on tcp"
# The tcp provider of libfabric 1.17 leaks for each endpoint and connection; that of 2.6 does not.
echo leak:libfabric.so >leaks
export FANRAIL_PROVIDER=tcp
run_all
examples/run-pair.sh ./static
timeout 60 cmake/wrapper
timeout 60 ./pages --pages 64 --seconds 0.1 | grep '"pages_per_s":[1-9]'

if have_soft_efa; then
	say "running them over soft-efa"
	# soft-efa never frees a thread's permit, by design.
	echo leak:permit_renew >leaks
	# The sanitizer wants to be loaded first only so that its malloc wins, and soft-efa has none.
	export FANRAIL_PROVIDER=efa ASAN_OPTIONS="verify_asan_link_order=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}"
	run_all "$root/scripts/with-soft-efa"
fi
