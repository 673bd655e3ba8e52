#!/usr/bin/env bash
# build-firmware.sh: builds the guests' firmware from the edk2 of Debian 13's source package and the series in
# firmware/, and prints the path of the cached OVMF.fd. The same inputs give the same bytes.
set -euo pipefail
images=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/cache.sh
. "$images/../scripts/cache.sh"
# shellcheck source=scripts/apt.sh
. "$images/../scripts/apt.sh"
# shellcheck source=images/require.sh
. "$images/require.sh"

if [ $# -ne 0 ]; then
    echo "usage: $0" >&2
    exit 2
fi

# Debian's own patches are left out: they change with each point release, and touch nothing that runs here.
source_name=edk2_2025.02.orig.tar.xz
source_sha256=b63b6053d6d89c74d9291f9e96fde1584be99e6fb9c169ba9511505129d6b049
source_archive=${CFX_EDK2_SOURCE:+$(realpath -m "$CFX_EDK2_SOURCE")}
patches=("$images"/../firmware/series/*.patch)

# Debian's tools, whatever else the caller has installed.
PATH=/usr/bin:/bin
require "the firmware" gcc:gcc make:make nasm:nasm python3:python3 patch:patch xz-utils:xz \
    uuid-dev:/usr/include/uuid/uuid.h

inputs() {
    local patch
    echo "source: $source_sha256"
    echo "compiler: $(gcc --version | sed -n 1p)"
    echo "linker: $(ld --version | sed -n 1p)"
    echo "assembler: $(nasm -v)"
    for patch in "${patches[@]}"; do
        echo "${patch##*/}: $(sha256sum <"$patch" | cut -d' ' -f1)"
    done
}

unpack() {
    if [ -z "$source_archive" ]; then
        private_apt "$PWD/apt" "deb-src $(mirror) trixie"
        "${apt[@]}" source --download-only --tar-only edk2
        source_archive=$PWD/$source_name
    fi
    if ! sha256sum --check --status <<<"$source_sha256  $source_archive"; then
        echo "$source_archive is not Debian's $source_name, whose SHA-256 is $source_sha256"
        return 1
    fi
    tar -xf "$source_archive" --strip-components 1
}

# The build takes settings from many variables, so it gets none of the caller's.
edk2() {
    env -i PATH="$PWD/BaseTools/BinWrappers/PosixLike:$PATH" TZ=UTC TMPDIR="$PWD" SOURCE_DATE_EPOCH=0 \
        PYTHONHASHSEED=0 PYTHON_COMMAND=python3 WORKSPACE="$PWD" EDK_TOOLS_PATH="$PWD/BaseTools" "$@"
}

build() {
    local patch file
    mkdir "$1/tree"
    cd "$1/tree"
    unpack
    # edk2's lines end in CR LF, and those of the series do not.
    sed -n 's|^--- a/||p' "${patches[@]}" | xargs sed -i 's/\r$//'
    for patch in "${patches[@]}"; do
        patch -p1 --batch --forward <"$patch"
    done
    for file in build_rule target tools_def; do
        cp "BaseTools/Conf/$file.template" "Conf/$file.txt"
    done
    edk2 make -C BaseTools/Source/C -j "$(nproc)" VFRAUTOGEN= APPLICATIONS='GenFfs GenFv GenFw GenSec LzmaCompress'
    edk2 build --quiet -n "$(nproc)" -a X64 -t GCC5 -b RELEASE -p OvmfPkg/AmdSev/AmdSevX64.dsc
    cp Build/AmdSev/RELEASE_GCC5/FV/OVMF.fd ..
    cat License.txt OvmfPkg/License.txt CryptoPkg/Library/OpensslLib/openssl/LICENSE.txt >../licences.txt
    cd ..
    inputs >inputs.txt
    rm -rf tree
    sha256sum OVMF.fd licences.txt inputs.txt >SHA256SUMS
}

folder=$(cached firmware "$(inputs) $(declare -f edk2 build)" build_anywhere)
printf '%s\n' "$folder/OVMF.fd"
