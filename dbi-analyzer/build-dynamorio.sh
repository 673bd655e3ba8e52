#!/usr/bin/env bash
# Builds the DynamoRIO source that the dynamorio-sys crate bundles, and prints the cached build's
# folder: the value for DRIO_BUILD_DIR.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/cache.sh
. "$root/scripts/cache.sh"
# shellcheck source=images/require.sh
. "$root/images/require.sh"
require DynamoRIO build-essential:g++ build-essential:make cmake:cmake zlib1g-dev:/usr/include/zlib.h

options=(
    -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_ASM_COMPILER=/usr/bin/as -DCMAKE_ASM_FLAGS=
    -DBUILD_CLIENTS=NO -DBUILD_DOCS=NO -DBUILD_EXT=NO -DBUILD_SAMPLES=NO -DBUILD_TESTS=NO
    -DBUILD_TOOLS=NO -DDISABLE_WARNINGS=YES
)

build() {
    local manifest work=$1/work
    manifest=$("${CARGO:-cargo}" metadata --locked --format-version 1 --manifest-path "$root/Cargo.toml" |
        grep -o '"manifest_path":"[^"]*/dynamorio-sys-[^"/]*/Cargo.toml"' | cut -d'"' -f4)
    cmake -S "$(dirname "$manifest")/dynamorio" -B "$work" "${options[@]}"
    cmake --build "$work" --parallel "$(nproc)" --target dynamorio api_headers
    mkdir -p "$1/lib64/release"
    cp -r "$work/include" "$1/"
    cp "$work/lib64/release/libdynamorio.so" "$1/lib64/release/"
    rm -rf "$work"
}

crate=$(grep -A3 '^name = "dynamorio-sys"' "$root/Cargo.lock" | grep -E '^(version|checksum)')
cached dynamorio "$crate ${options[*]} $(cc --version | head -n 1)" build
