#!/usr/bin/env bash
# Builds the guest kernel from Debian's linux-source-6.12, and prints the path of the cached bzImage.
set -euo pipefail
images=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/cache.sh
. "$images/../scripts/cache.sh"
# shellcheck source=images/require.sh
. "$images/require.sh"

source_archive=/usr/src/linux-source-6.12.tar.xz
require "the guest kernel" "linux-source-6.12:$source_archive" gcc:cc make:make flex:flex bison:bison \
    bc:bc xz-utils:xz libelf-dev:/usr/include/libelf.h

build() {
    local tree=$1/tree
    mkdir "$tree"
    tar -xf "$source_archive" -C "$tree" --strip-components 1
    export KBUILD_BUILD_TIMESTAMP=1970-01-01 KBUILD_BUILD_USER=cfx KBUILD_BUILD_HOST=cfx
    # The kernel's scripts split paths at spaces, so they get none from outside the tree.
    export TMPDIR=$tree
    cp "$images/guest.config" "$tree/guest.config"
    make -C "$tree" tinyconfig
    (cd "$tree" && scripts/kconfig/merge_config.sh -m .config guest.config)
    make -C "$tree" olddefconfig
    make -C "$tree" -j "$(nproc)" bzImage
    cp "$tree/arch/x86/boot/bzImage" "$1/bzImage"
    cp "$tree/.config" "$1/config"
    rm -rf "$tree"
}

settings=$(grep -E '^(# )?CONFIG_' "$images/guest.config" | LC_ALL=C sort)
key="$(sha256sum <"$source_archive") $settings $(declare -f build) $(cc --version | head -n 1)"
folder=$(cached kernel "$key" build)
printf '%s\n' "$folder/bzImage"
