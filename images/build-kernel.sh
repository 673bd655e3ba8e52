#!/usr/bin/env bash
# build-kernel.sh [--unpatched|--kata]: builds the guest kernel from Debian's linux-source-6.12 and the series
# in kernel-patch/, and prints the path of the cached bzImage. The same inputs give the same bytes.
set -euo pipefail
images=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/cache.sh
. "$images/../scripts/cache.sh"
# shellcheck source=images/require.sh
. "$images/require.sh"

source_archive=/usr/src/linux-source-6.12.tar.xz
series=$images/../kernel-patch/series
fragments=("$images/guest.config")
patches=()
case "$*" in
"" | --kata)
    fragments+=("$series/options.config")
    [ $# = 0 ] || fragments+=("$images/kata.config")
    patches=("$series"/*.patch)
    ;;
--unpatched) ;;
*)
    echo "usage: $0 [--unpatched|--kata]" >&2
    exit 2
    ;;
esac

# Debian's tools, whatever else the caller has installed.
PATH=/usr/bin:/bin
require "the guest kernel" "linux-source-6.12:$source_archive" gcc:gcc make:make flex:flex bison:bison \
    bc:bc patch:patch xz-utils:xz libelf-dev:/usr/include/libelf.h

settings() {
    grep -hE '^(# )?CONFIG_' "${fragments[@]}" | LC_ALL=C sort
}

inputs() {
    local patch
    echo "source: $(sha256_of "$source_archive" | cut -d' ' -f1)"
    echo "compiler: $(gcc --version | sed -n 1p)"
    echo "linker: $(ld --version | sed -n 1p)"
    echo "settings: $(settings | sha256sum | cut -d' ' -f1)"
    for patch in "${patches[@]}"; do
        echo "${patch##*/}: $(sha256sum <"$patch" | cut -d' ' -f1)"
    done
}

# Kbuild takes settings from dozens of variables, so it gets none of the caller's. Its scripts split
# paths at spaces, so TMPDIR is inside the tree too.
kbuild() {
    env -i PATH="$PATH" TZ=UTC TMPDIR="$PWD" KBUILD_BUILD_TIMESTAMP=1970-01-01 KBUILD_BUILD_VERSION=1 \
        KBUILD_BUILD_USER=cfx KBUILD_BUILD_HOST=cfx "$@"
}

build() {
    local patch
    mkdir "$1/tree"
    cd "$1/tree"
    tar -xf "$source_archive" --strip-components 1
    for patch in "${patches[@]}"; do
        patch -p1 --batch --forward <"$patch"
    done
    settings >guest.config
    kbuild make tinyconfig
    kbuild scripts/kconfig/merge_config.sh -m .config guest.config
    kbuild make olddefconfig
    # Kconfig silently overrides a setting whose dependencies disagree with it.
    if grep -vxFf .config guest.config; then
        echo "the settings above did not take effect"
        return 1
    fi
    kbuild make -j "$(nproc)" bzImage
    cp arch/x86/boot/bzImage System.map ..
    cp .config ../config
    cd ..
    inputs >inputs.txt
    rm -rf tree
    sha256sum bzImage System.map config inputs.txt >SHA256SUMS
}

folder=$(cached kernel "$(inputs) $(declare -f kbuild build)" build_anywhere)
printf '%s\n' "$folder/bzImage"
