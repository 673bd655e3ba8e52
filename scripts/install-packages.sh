#!/usr/bin/env bash
# Installs what building and testing cfx needs on Debian 12: the missing packages, and a Rust
# toolchain if rustup is there to fetch one. With --no-tests, only what cfxctl itself needs.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

packages=(
    # DynamoRIO and its bindings
    build-essential cmake libclang-dev zlib1g-dev
    # the guest kernel
    linux-source-6.12 flex bison bc patch libelf-dev libssl-dev xz-utils
    # attestation, which also needs libssl-dev
    pkg-config ca-certificates
    # the fleet's state
    libsqlite3-dev
    # guests and images
    qemu-system-x86 crun skopeo cpio
)
test_packages=(
    shellcheck ucspi-tcp openssl libsodium-dev libmbedtls-dev nettle-dev libgcrypt20-dev libwolfssl-dev musl-tools
    sqlite3 perl python3 python3-venv libpython3.11-testsuite
    # table look-ups and variable-time integers
    libtomcrypt-dev libtommath-dev
    # other linkers, strip tools and runtimes, and a debugger
    lld mold llvm luajit gpgv libnss3 gdb
    # the tests of the kernel series: an ACPI table, and the kernel's seccomp selftest
    git acpica-tools libcap-dev
    # libvirt hosts: the daemon without its system service, which is in libvirt-daemon-system
    libvirt-daemon libvirt-clients libxml2-utils netcat-openbsd
    # other readers of the guests' disks
    erofs-utils cryptsetup-bin
    # a registry for releases, and the checker of systemd's units
    docker-registry systemd
    # the presets, and their tests
    nginx haproxy lighttpd lighttpd-mod-openssl openssh-client minisign curl
)
[ "${1:-}" = --no-tests ] || packages+=("${test_packages[@]}")

# Debian starts these as it installs them, on public ports. The tests start their own, on loopback.
servers=(docker-registry nginx haproxy lighttpd)

fail() {
    echo "cfx: $*" >&2
    exit 2
}

install_packages() {
    local package missing=() services=() as_root=() status=0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
    command -v dpkg-query >/dev/null ||
        fail "this is not Debian; install the equivalents of: ${packages[*]}"
    for package in "${packages[@]}"; do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -x installed >/dev/null ||
            missing+=("$package")
    done
    if [ "${#missing[@]}" -eq 0 ]; then
        return
    elif [ "$(id -u)" -eq 0 ]; then
        echo "cfx: installing Debian packages: ${missing[*]}"
    else
        command -v sudo >/dev/null || fail "sudo is missing; as root, run: apt-get install ${missing[*]}"
        echo "cfx: installing Debian packages through sudo: ${missing[*]}"
        as_root=(sudo)
    fi
    for package in "${servers[@]}"; do
        if [[ " ${missing[*]} " == *" $package "* && -d /run/systemd/system ]]; then
            services+=("$package.service")
        fi
    done
    "${as_root[@]}" "${apt[@]}" update ||
        echo "cfx: some package lists could not be updated; trying with the others"
    [ "${#services[@]}" -eq 0 ] || "${as_root[@]}" systemctl mask --runtime "${services[@]}"
    "${as_root[@]}" "${apt[@]}" install -y --no-install-recommends "${missing[@]}" || status=$?
    if [ "${#services[@]}" -gt 0 ]; then
        "${as_root[@]}" systemctl unmask --runtime "${services[@]}"
        "${as_root[@]}" systemctl disable "${services[@]}"
    fi
    return "$status"
}

rust_is_new_enough() {
    local found
    found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || return
    printf '%s\n' "$1" "$found" | sort --version-sort --check=quiet
}

install_rust() {
    local wanted
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    cd "$root"
    if rust_is_new_enough "$wanted" && { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
        return
    fi
    command -v rustup >/dev/null ||
        fail "Rust $wanted or later is needed, with rustfmt and clippy, and Debian 12's is older." \
            "Install rustup (https://rustup.rs), then run this again."
    if ! rust_is_new_enough "$wanted"; then
        echo "cfx: installing Rust $wanted through rustup, and selecting it for $root only"
        rustup toolchain install --no-self-update --profile minimal "$wanted"
        rustup override set "$wanted"
    fi
    echo "cfx: installing rustfmt and clippy through rustup"
    rustup component add rustfmt clippy
}

install_packages
install_rust
