#!/usr/bin/env bash
# run.sh NAME: runs NAME.c on this processor, built with the parts of the series that need no privilege.
set -euo pipefail
native=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git init --quiet
for patch in "$native"/../series/*.patch; do
    git apply --include '*/fpu/xor.h' --include '*/regsave_macros.S' --include '*/asm/regsave.h' "$patch"
done

sources=("$native/$1.c")
[ ! -e "$native/$1.S" ] || sources+=("$native/$1.S")
# As in the kernel, the compiler must leave the vector registers alone.
cc -O2 -Wall -Wextra -Werror -mgeneral-regs-only -no-pie -I . -I arch/x86/include "${sources[@]}" -o program
./program
