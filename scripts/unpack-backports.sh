#!/usr/bin/env bash
# Prints a folder that holds packages for the tests, unpacked and not installed: QEMU and libvirt from
# bookworm-backports, which know SEV-SNP, and an sshd, which nobody should get as a side effect.
set -euo pipefail
# shellcheck source=scripts/cache.sh
. "$(dirname "$0")/cache.sh"
# shellcheck source=scripts/packages.sh
. "$(dirname "$0")/packages.sh"

packages=(
    {qemu-system-{x86,common,data},libvirt-common}/bookworm-backports
    {openssh-server,libwrap0,libnss-wrapper}/bookworm
)

# With lists of its own, apt needs no root and leaves the system's settings alone.
unpack() {
    local uri archive apt=(
        apt-get -q -o "Dir::Etc::SourceList=$1/apt/sources.list" -o "Dir::Etc::SourceParts=$1/apt/none"
        -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt" -o Debug::NoLocking=true
        -o "APT::Sandbox::User=$(id -un)"
    )
    uri=$(mirror)
    if [ -z "$uri" ]; then
        echo "apt's sources name no mirror of Debian 12 (bookworm)"
        return 1
    fi
    mkdir -p "$1"/apt/{none,lists/partial}
    printf "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n" \
        "$uri" bookworm "$uri" bookworm-backports >"$1/apt/sources.list"
    "${apt[@]}" --error-on=any update
    (cd "$1/apt" && "${apt[@]}" download "${packages[@]}")
    for archive in "$1"/apt/*.deb; do
        dpkg-deb --extract "$archive" "$1"
    done
    rm -rf "$1/apt"
}

cached backports "${packages[*]} $(declare -f unpack)" unpack
