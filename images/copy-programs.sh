#!/usr/bin/env bash
# copy-programs.sh ROOT PROGRAM...: copies this machine's programs, with the loader and the libraries
# that they need, to the same places under ROOT. Like Debian's own, ROOT has its /bin and /lib in /usr.
set -euo pipefail
root=$1
shift
umask 022

for folder in bin sbin lib lib64; do
    mkdir -p "$root/usr/$folder"
    ln -sfn "usr/$folder" "$root/$folder"
done

# Copies a file, and links to it by the name that it was asked for.
copy() {
    local real name
    real=$(realpath -e "$1")
    name=$(realpath -e "$(dirname "$1")")/$(basename "$1")
    install -D -m "$(stat -c %a "$real")" "$real" "$root$real"
    if [ ! -e "$root$name" ]; then
        mkdir -p "$root$(dirname "$name")"
        ln -sfn "$(realpath --relative-to="$(dirname "$name")" "$real")" "$root$name"
    fi
}

for program; do
    copy "$program"
    # ldd fails on a static program, which needs nothing.
    { env -u LD_LIBRARY_PATH -u LD_PRELOAD ldd "$program" 2>/dev/null || true; } |
        awk '{ for (i = 1; i <= NF; i++) if ($i ~ /^\//) print $i }' |
        while read -r library; do copy "$library"; done
done
