# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts that source this use the lists.
# The Debian 12 packages that cfx needs, and where they come from.

# Only bookworm-security has it.
kernel_source=linux-source-6.12

build_packages=(
    # DynamoRIO and its bindings
    build-essential cmake libclang-dev zlib1g-dev
    # attestation, and the fleet's state
    pkg-config libssl-dev libsqlite3-dev
)
# Also what the .deb depends on.
run_packages=(
    # the guest kernel
    "$kernel_source" gcc libc6-dev make flex bison bc patch libelf-dev xz-utils
    # the firmware
    nasm uuid-dev python3
    # guests and images
    qemu-system-x86 crun skopeo cpio ca-certificates
    # the throwaway keys of presets
    openssl
)
test_packages=(
    shellcheck ucspi-tcp libsodium-dev libmbedtls-dev nettle-dev libgcrypt20-dev libwolfssl-dev musl-tools
    sqlite3 perl python3-venv libpython3.11-testsuite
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
    # man pages
    man-db
    # the presets, and their tests
    nginx haproxy lighttpd lighttpd-mod-openssl openssh-client minisign curl
)
# Only for the long runs of `make soak`.
soak_packages=(postgresql-15 gpg openssh-server ripgrep)

# The mirror from which this system gets Debian 12.
mirror() {
    # shellcheck disable=SC2016 # apt expands the field.
    apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' \
        'Component: main' 'Identifier: Packages' | sed -n 1p
}
