#!/usr/bin/env bash
# copy-programs.sh ROOT PROGRAM...: copies this machine's programs, with the loader and the libraries
# that they need, to the same places under ROOT. Like Debian's own, ROOT has its /bin and /lib in /usr.
set -euo pipefail
root=$1
shift
umask 022

mkdir -p "$root"/usr/{bin,sbin,lib,lib64}
ln -sfn -t "$root" usr/{bin,sbin,lib,lib64}

# Every guest's initramfs is made this way, so each tool runs once for all files. ldd fails on a static
# program, which needs nothing.
listed=$({
    realpath --no-symlinks -e -- "$@" || exit
    { env -u LD_LIBRARY_PATH -u LD_PRELOAD ldd "$@" 2>/dev/null || true; } |
        awk '/^\t/ { for (i = 1; i <= NF; i++) if ($i ~ /^\//) print $i }'
} | sort -u)
mapfile -t names <<<"$listed"
mapfile -t files < <(realpath -- "${names[@]}")
mapfile -t folders < <(dirname -- "${names[@]}" | xargs -d '\n' realpath --)
printf '%s\n' "${files[@]#/}" | sort -u |
    tar --create --directory / --hard-dereference --verbatim-files-from --files-from - |
    tar --extract --directory "$root" --preserve-permissions --no-same-owner --touch

# Each is also found by the name that it was asked for.
for index in "${!names[@]}"; do
    name=$root${folders[index]}/${names[index]##*/}
    if [ ! -e "$name" ]; then
        [ -d "${name%/*}" ] || mkdir -p "${name%/*}"
        ln -sfnr "$root${files[index]}" "$name"
    fi
done
