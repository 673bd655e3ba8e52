#!/usr/bin/env bash
# Builds the kernel's own tests of signals, ptrace and system calls as static programs, and prints
# the cached folder that holds them.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/cache.sh
. "$root/scripts/cache.sh"
# shellcheck source=images/require.sh
. "$root/images/require.sh"

source_archive=/usr/src/linux-source-6.12.tar.xz
require "the kernel's selftests" "linux-source-6.12:$source_archive" gcc:cc xz-utils:xz \
    libcap-dev:/usr/include/sys/capability.h

# Each is a program's sources. Those that need 32-bit code, an LDT or I/O ports are left out, since
# the guest kernel has none. So is sysret_ss_attrs: under QEMU its far return makes any kernel oops.
programs=(
    x86/check_initial_reg_state.c x86/corrupt_xstate_header.c x86/fsgsbase.c x86/mov_ss_trap.c
    x86/nx_stack.c x86/sigaltstack.c x86/sigtrap_loop.c x86/single_step_syscall.c
    x86/syscall_arg_fault.c x86/syscall_nt.c x86/syscall_numbering.c x86/test_mremap_vdso.c
    x86/sigreturn.c x86/test_vsyscall.c
    "x86/sysret_rip.c x86/clang_helpers_64.S"
    ptrace/get_syscall_info.c ptrace/peeksiginfo.c seccomp/seccomp_bpf.c
)

build() {
    local program sources extra
    mkdir "$1/tree" "$1/programs"
    tar -xf "$source_archive" -C "$1/tree" --strip-components 1 --wildcards \
        '*/tools/testing/selftests/*' '*/arch/x86/include/*'
    cd "$1/tree/tools/testing/selftests"
    for program in "${programs[@]}"; do
        read -ra sources <<<"$program"
        extra=()
        case $program in
        *check_initial_reg_state*) extra=("-Wl,-ereal_start") ;;
        *nx_stack*) extra=("-Wl,-z,noexecstack") ;;
        esac
        cc -O2 -std=gnu99 -D_GNU_SOURCE= -DCAN_BUILD_64 -pthread -static -no-pie -s -I. \
            "${extra[@]}" -o "$1/programs/$(basename "${sources[0]}" .c)" "${sources[@]}" -lcap
    done
    rm -rf "$1/tree"
}

key="$(sha256_of "$source_archive") ${programs[*]} $(declare -f build) $(cc --version | head -n 1)"
folder=$(cached kernel-selftests "$key" build)
printf '%s\n' "$folder/programs"
