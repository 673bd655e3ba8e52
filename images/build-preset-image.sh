#!/usr/bin/env bash
# build-preset-image.sh LAYOUT PATH...: writes a new OCI layout with these programs and folders of this
# machine, their libraries, the user nobody, and /tmp. In place of initdb it gets what that makes.
set -euo pipefail
images=$(cd "$(dirname "$0")" && pwd)
layout=$1
shift
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
umask 022
chmod 755 "$root"

for path; do
    if [ -d "$path" ]; then
        mkdir -p "$root$path"
        cp --archive "$path/." "$root$path"
    elif [ "${path##*/}" = initdb ]; then
        mkdir -p "$root/usr/share"
        bash "$images/make-cluster.sh" "$path" "$root/usr/share/cluster"
    else
        bash "$images/copy-programs.sh" "$root" "$path"
    fi
done
install -d -m 1777 "$root/tmp"
mkdir -p "$root/etc"
printf '%s\n' root:x:0:0::/:/bin/false nobody:x:65534:65534::/tmp:/bin/false >"$root/etc/passwd"
printf '%s\n' root:x:0: nogroup:x:65534: >"$root/etc/group"
bash "$images/pack-image.sh" "$root" "$layout" '{"Env": ["PATH=/usr/sbin:/usr/bin"]}'
