#!/usr/bin/env bash
# Installs what building and testing cfx needs on Debian 12 or 13: the missing packages, and a Rust
# toolchain if rustup is there to fetch one. With --no-tests, only what cfxctl itself needs.
# With --soak, also what the long runs need, and with --bench what the benchmark does.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

# shellcheck source=scripts/packages.sh
. "$root/scripts/packages.sh"
packages=("${build_packages[@]}" "${guest_build_packages[@]}" "${run_packages[@]}")
[ "${1:-}" = --no-tests ] || packages+=("${test_packages[@]}")
[ "${1:-}" != --soak ] || packages+=("${soak_packages[@]}")
[ "${1:-}" != --bench ] || packages+=("${bench_packages[@]}")

# Debian starts these as it installs them, on public ports. The tests start their own, on loopback.
# A colon comes before the name of the service where that differs.
servers=(docker-registry nginx haproxy lighttpd caddy "postgresql-$postgresql:postgresql" openssh-server:ssh etcd-server:etcd)

fail() {
    echo "cfx: $*" >&2
    exit 2
}

# For a system whose sources lack bookworm-security, as debootstrap's do. They are left as they are.
install_kernel_source() {
    local uri folder options status=0
    uri=$(mirror)
    folder=$(mktemp -d)
    chmod 755 "$folder"
    mkdir -p "$folder"/{none,lists/partial}
    printf 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n' \
        "$uri" bookworm "${uri%/}-security" bookworm-security >"$folder/sources.list"
    options=(-o "Dir::Etc::SourceList=$folder/sources.list" -o "Dir::Etc::SourceParts=$folder/none"
        -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder")
    echo "cfx: apt's sources lack bookworm-security; taking $kernel_source from ${uri%/}-security"
    "${as_root[@]}" "${apt[@]}" "${options[@]}" --error-on=any update &&
        "${as_root[@]}" "${apt[@]}" "${options[@]}" install -y --no-install-recommends "$kernel_source" ||
        status=$?
    "${as_root[@]}" rm -rf "$folder"
    [ "$status" -eq 0 ] || fail "cannot install $kernel_source; add bookworm-security to apt's sources"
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
        if [[ " ${missing[*]} " == *" ${package%:*} "* && -d /run/systemd/system ]]; then
            services+=("${package#*:}.service")
        fi
    done
    "${as_root[@]}" "${apt[@]}" update ||
        echo "cfx: some package lists could not be updated; trying with the others"
    apt-cache show "$kernel_source" &>/dev/null || install_kernel_source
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
        fail "Rust $wanted or later is needed, with rustfmt and clippy, and Debian's is older." \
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
