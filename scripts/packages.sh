# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts that source this use the lists.
# The packages that cfx needs, on Debian 12 and 13.

# shellcheck source=scripts/apt.sh
. "$(dirname "${BASH_SOURCE[0]}")/apt.sh"

# On Debian 12, only bookworm-security has it.
kernel_source=linux-source-6.12

case $(release) in
trixie) python=3.13 postgresql=17 ;;
*) python=3.11 postgresql=15 ;;
esac

build_packages=(
    # DynamoRIO and its bindings
    build-essential cmake libclang-dev zlib1g-dev
    # attestation, and the fleet's state
    pkg-config libssl-dev libsqlite3-dev
)
# The .deb carries what these build, and only suggests them.
guest_build_packages=(
    # the kernel
    "$kernel_source" gcc libc6-dev make flex bison bc patch libelf-dev xz-utils
    # the firmware
    nasm uuid-dev python3
)
# Also what the .deb depends on.
run_packages=(
    # guests and images
    qemu-system-x86 passt crun nftables e2fsprogs skopeo cpio ca-certificates
    # the throwaway keys of presets
    openssl
)
test_packages=(
    shellcheck ucspi-tcp libsodium-dev libmbedtls-dev nettle-dev libgcrypt20-dev libwolfssl-dev musl-tools
    sqlite3 perl python3-venv "libpython$python-testsuite"
    # table look-ups and variable-time integers
    libtomcrypt-dev libtommath-dev
    # other linkers, strip tools and runtimes, and a debugger
    lld mold llvm luajit golang-go age ocaml-nox gpgv libnss3 gdb
    # the tests of the kernel series: an ACPI table, and the kernel's seccomp selftest
    git acpica-tools libcap-dev
    # libvirt hosts: the daemon without its system service, which is in libvirt-daemon-system
    libvirt-daemon libvirt-clients libxml2-utils netcat-openbsd
    # other readers of the guests' disks
    erofs-utils cryptsetup-bin
    # a registry for releases, and the checker of systemd's units
    docker-registry systemd
    # the model checker for the runtime's protocol
    spin
    # man pages
    man-db
    # the presets, and their tests
    nginx haproxy lighttpd lighttpd-mod-openssl caddy openssh-client minisign curl "postgresql-$postgresql" pgbouncer
)
# Only for `make bench`. The tools of Redis include its server, without a service.
bench_packages=(mawk zstd redis-tools)
# Only for the long runs of `make soak`.
soak_packages=(restic etcd-server gpg openssh-server ripgrep memcached zstd redis-tools buildah mmdebstrap iproute2)
# The Bochs of Debian 12 is too old: see kernel-patch/bochs.sh.
[ "$(release)" = bookworm ] || soak_packages+=(bochs bochs-term seabios isolinux syslinux-common xorriso)
