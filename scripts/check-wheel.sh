#!/bin/sh
# Installs the release wheel of an architecture, moves pages between two processes with it, and runs
# its back end in the newest NIXL. This machine's own architecture runs on glibc 2.28. The other one
# runs under QEMU, on the glibc that the system's libfabric needs.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
. "$root/scripts/common.sh"
arch=${1:?usage: scripts/check-wheel.sh x86_64|aarch64}
runner=$manylinux/$arch/runner

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

if [ "$arch" = "$(uname -m)" ]; then
	glibc=$manylinux/$arch/$arch-conda-linux-gnu/sysroot/lib64
	launcher="'$glibc/ld-2.28.so' --inhibit-cache --library-path '$glibc:$runner/usr/lib'"
	expected="$arch glibc 2.28"
else
	launcher="qemu-$arch -L '$runner'"
	expected="$arch glibc"
fi
# Python takes this script for its executable, so its child processes start in the same way.
cat >python <<END
#!/bin/sh
PYTHONEXECUTABLE='$scratch/python' PYTHONHOME='$runner/usr' exec $launcher '$runner/usr/bin/python3' "\$@"
END
chmod +x python
./python -c 'import os; print(os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"))' | grep "^$expected"

version=$(./python -c 'import sys; print(*sys.version_info[:2], sep=".")')
"$build/venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
	--target site --platform "manylinux_2_28_$arch" --python-version "$version" --only-binary :all: \
	"$(wheels_of "$arch")"/fanrail-*.whl numpy "nixl==${newest_nixl##*/}" "nixl-cu12==${newest_nixl##*/}"

unset FANRAIL_LIBFABRIC
export PYTHONPATH="$scratch/site" FANRAIL_PROVIDER=tcp NIXL_PLUGIN_DIR="$scratch/plugins"
for path in direct packed; do
	./python -m fanrail bench --path $path --page-size 8K --pool 8M --pages 64 --seconds 0.2 --json |
		grep '"verified":true'
done
mkdir plugins
./python -m fanrail nixl install
./python -m fanrail nixl check
say "the wheel for $arch works"
