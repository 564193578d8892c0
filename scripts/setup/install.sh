# Installing from the system's package manager and from conda-forge.
# shellcheck shell=sh disable=SC2154 # common.sh sets the paths.

have_header() {
	echo "#include <$1>" | "${CC:-cc}" -E - >/dev/null 2>&1
}

# Asks the tools and not the package database, so that a copy from elsewhere counts.
is_present() {
	case $1 in
	cc) have_header stdio.h ;;
	c++) have "${CXX:-c++}" ;;
	asan) echo 'int main(void) {}' | "${CC:-cc}" -fsanitize=address -x c - -o /dev/null 2>/dev/null ;;
	hwloc) pkg-config --exists hwloc 2>/dev/null ;;
	udev) pkg-config --exists libudev 2>/dev/null ;;
	ibverbs) have_header infiniband/verbs.h ;;
	libfabric) have_header rdma/fabric.h ;;
	iproute) PATH=$PATH:/usr/sbin:/sbin have ip ;;
	ibverbs-providers) [ -e /etc/libibverbs.d/rxe.driver ] ;;
	qemu-user) have qemu-aarch64 ;;
	numa) have_header numa.h ;;
	venv) python3 -c 'import ensurepip, venv' 2>/dev/null ;;
	*) have "$1" ;;
	esac
}

package_names() {
	case $1:$2 in
	apt:cc) echo gcc libc6-dev ;;
	dnf:cc) echo gcc glibc-devel ;;
	apt:c++) echo g++ ;;
	dnf:c++) echo gcc-c++ ;;
	apt:asan) echo gcc ;;
	dnf:asan) echo libasan ;;
	dnf:pkg-config) echo pkgconf-pkg-config ;;
	apt:hwloc) echo libhwloc-dev ;;
	dnf:hwloc) echo hwloc-devel ;;
	apt:udev) echo libudev-dev ;;
	dnf:udev) echo systemd-devel ;;
	apt:ibverbs) echo libibverbs-dev ;;
	dnf:ibverbs) echo rdma-core-devel ;;
	apt:libfabric) echo libfabric-dev ;;
	dnf:libfabric) echo libfabric-devel ;;
	apt:iproute) echo iproute2 ;;
	apt:xz) echo xz-utils ;;
	apt:numa) echo libnuma-dev ;;
	dnf:numa) echo numactl-devel ;;
	apt:venv) echo python3-venv ;;
	dnf:venv) echo python3 ;;
	apt:curl) echo curl ca-certificates ;;
	dnf:shellcheck) echo ShellCheck ;;
	*) echo "$2" ;;
	esac
}

# missing_packages apt|dnf NEED...
missing_packages() {
	naming=$1
	shift
	for need; do
		is_present "$need" || package_names "$naming" "$need"
	done | tr '\n' ' ' | sed 's/ $//'
}

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
	# One unreachable repository fails the update, but need not stop the installation.
	as_root apt-get update -qq || say "apt-get update failed; trying with the package lists at hand"
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=120 "$@" >/dev/null
}

dnf_install() {
	as_root dnf install -y -q "$@" && return
	say "on RHEL and its kin, some packages are in the CRB and EPEL repositories"
	return 1
}

require_packages() {
	manager=apt
	if ! have apt-get && have dnf; then
		manager=dnf
	fi
	packages=$(missing_packages $manager "$@")
	[ -n "$packages" ] || return 0

	have apt-get || have dnf ||
		die "found neither apt nor dnf; install your system's equivalents of these Debian packages: $packages"
	[ "$(id -u)" = 0 ] || have sudo ||
		die "not root, and there is no sudo; have these installed with $manager: $packages"
	say "installing with $manager: $packages"
	# shellcheck disable=SC2086 # One word to a package.
	"${manager}_install" $packages || die "$manager could not install: $packages"

	packages=$(missing_packages $manager "$@")
	[ -z "$packages" ] || die "installed, but still not found (check CC, PATH and PKG_CONFIG_PATH): $packages"
}

# A client that is only a shell function is found by the variable that its activation exports.
conda_client() {
	for client in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
		[ -n "$client" ] && command -v "$client" && return
	done
}

# conda_create PREFIX SPEC...
conda_create() {
	conda_prefix=$1
	shift
	say "installing conda-forge's $* in ${conda_prefix#"$root"/}"
	rm -rf "$conda_prefix"
	"$(conda_client)" create --yes --quiet --prefix "$conda_prefix" --override-channels --channel conda-forge "$@" >&2
}
