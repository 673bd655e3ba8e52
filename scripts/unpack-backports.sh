#!/usr/bin/env bash
# Prints a folder that holds packages for the tests, unpacked and not installed: a QEMU and a libvirt that
# know SEV-SNP, which Debian 12 has as backports, and an sshd, which nobody should get as a side effect.
set -euo pipefail
# shellcheck source=scripts/cache.sh
. "$(dirname "$0")/cache.sh"
# shellcheck source=scripts/apt.sh
. "$(dirname "$0")/apt.sh"

own=$(release)
newer=${own/bookworm/bookworm-backports}
packages=(
    {qemu-system-{x86,common,data},libvirt{0,-common,-clients}}/"$newer"
    libvirt-daemon{,-common,-log,-driver-qemu,-driver-storage}/"$newer"
    {openssh-server,libwrap0,libnss-wrapper}/"$own"
)

unpack() {
    local archive sources=("deb $(mirror) $own")
    [ "$newer" = "$own" ] || sources+=("deb $(mirror) $newer")
    private_apt "$1/apt" "${sources[@]}"
    (cd "$1/apt" && "${apt[@]}" -o Debug::NoLocking=true download "${packages[@]}")
    for archive in "$1"/apt/*.deb; do
        dpkg-deb --extract "$archive" "$1"
    done
    rm -rf "$1/apt"
}

cached backports "${packages[*]} $(declare -f unpack)" unpack
