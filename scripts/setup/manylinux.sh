# The toolchain of a release wheel: compilers and a glibc 2.28 to link against, and hwloc built by
# them. One for each architecture goes in build/manylinux.
# shellcheck shell=sh disable=SC2154 # common.sh sets the paths.

# conda-forge's newest Rust whose standard library is at hand for both architectures.
manylinux_rust=1.94.0

# private_apt ARGUMENT...
# Runs apt-get with its lists and downloads in the current folder, so the machine's do not change.
private_apt() {
	mkdir -p apt/lists/partial apt/archives/partial
	apt-get -qq -o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt" -o Debug::NoLocking=1 "$@"
}

# Unpacks the source of the system's own hwloc in the current folder.
unpack_hwloc() {
	mkdir parts
	for list in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
		[ ! -f "$list" ] || sed -E 's/^deb /deb-src /; s/^Types:.*/Types: deb-src/' "$list" >"parts/${list##*/}"
	done
	set -- -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$PWD/parts"
	# A repository that has no sources fails the update, and does not matter.
	private_apt "$@" update || true
	private_apt "$@" source --download-only hwloc && tar -xf hwloc_*.orig.tar.*[2z] --strip-components 1
}

# build_hwloc PREFIX TRIPLE
# A distribution's build needs that distribution's glibc, and conda-forge's needs libxml2 and ICU.
# This one needs only libc, and reads the PCI tree from sysfs as the others do.
build_hwloc() {
	PATH=$PATH:$1/bin
	./configure --host "$2" --prefix "$1/hwloc" --libdir "$1/hwloc/lib" CC="$2-gcc" CFLAGS=-O2 \
		--enable-static --disable-shared --with-pic --disable-plugin-dlopen --disable-plugin-ltdl \
		--disable-cairo --disable-libxml2 --disable-libudev --disable-pci --disable-opencl \
		--disable-cuda --disable-nvml --disable-rsmi --disable-levelzero --disable-gl &&
		MAKEFLAGS='' make -j "$(nproc)" -C hwloc install && make -C include install &&
		install -D -m 644 hwloc.pc "$1/hwloc/lib/pkgconfig/hwloc.pc"
}

# set_up_manylinux ARCH
set_up_manylinux() {
	! have_manylinux "$1" || return 0
	conda_client >/dev/null && have apt-get || return 0
	prefix=$manylinux/$1 platform=linux-${1#x86_}
	require_packages bzip2
	conda_create "$prefix" "rust=$manylinux_rust" "rust-std-$1-unknown-linux-gnu=$manylinux_rust" \
		"gxx_impl_$platform=14" "sysroot_$platform=2.28"
	# These would put the prefix in the library path of all that the compilers link.
	rm -f "$prefix"/lib/gcc/*/*/specs
	say "building hwloc in ${prefix#"$root"/}"
	mkdir "$prefix/hwloc-source"
	(cd "$prefix/hwloc-source" && unpack_hwloc && build_hwloc "$prefix" "$1-conda-linux-gnu") >"$prefix/hwloc.log" 2>&1 ||
		die "could not build hwloc: $(tail -n 20 "$prefix/hwloc.log")"
	rm -r "$prefix/hwloc-source"
}

# unpack_foreign_packages DEBIAN_ARCH PACKAGE...
# Unpacks them and all that they need in the current folder.
unpack_foreign_packages() {
	options="-o APT::Architecture=$1 -o APT::Architectures=$1 -o Dir::State::status=/dev/null"
	shift
	# shellcheck disable=SC2086 # One word to an option.
	private_apt $options update || true
	# shellcheck disable=SC2086 # One word to an option.
	private_apt $options install -y --download-only --no-install-recommends "$@" || return
	for package in apt/archives/*.deb; do
		dpkg -x "$package" . || return
	done
	rm -r apt
}

# set_up_wheel_runner ARCH
# A Python and a libfabric, in which check-wheel.sh runs the wheel of that architecture.
set_up_wheel_runner() {
	have_manylinux "$1" || die "checking a release wheel needs apt, and micromamba, mamba or conda"
	runner=$manylinux/$1/runner
	[ "$1" = "$(uname -m)" ] || require_packages qemu-user
	[ ! -e "$runner/is-whole" ] || return 0
	if [ "$1" = "$(uname -m)" ]; then
		conda_create "$runner/usr" python=3.11 libfabric1=2.6 libstdcxx
	else
		say "unpacking the system's Python and libfabric for $1 in ${runner#"$root"/}"
		rm -rf "$runner"
		mkdir "$runner"
		debian_arch=$(echo "$1" | sed 's/aarch64/arm64/; s/x86_64/amd64/')
		(cd "$runner" && unpack_foreign_packages "$debian_arch" python3 libfabric1 libstdc++6) ||
			die "apt could not download the packages for $debian_arch"
	fi
	touch "$runner/is-whole"
}
