#!/usr/bin/env bash
# Runs the kernel's checkpatch on the series, with its strictest settings.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/cache.sh
. "$here/../scripts/cache.sh"

source_archive=/usr/src/linux-source-6.12.tar.xz

unpack() {
    tar -xf "$source_archive" -C "$1" --strip-components 2 --wildcards --no-wildcards-match-slash \
        '*/scripts/checkpatch.pl' '*/scripts/spelling.txt' '*/scripts/const_structs.checkpatch'
}

folder=$(cached checkpatch "$(sha256_of "$source_archive") $(declare -f unpack)" unpack)
cd "$folder"
./checkpatch.pl --no-tree --strict --terse "$here"/series/*.patch
