#!/usr/bin/env bash
# make-cluster.sh INITDB FOLDER: writes an empty PostgreSQL cluster, whose one role has no password.
# Under the analyzer in an emulated guest, initdb would take longer than all the rest of a workload.
set -euo pipefail
initdb=$1 folder=$(realpath -m "$2")
# Another user has to reach it, which $TMPDIR may not allow.
work=$(mktemp -d -p /tmp)
trap 'rm -rf "$work"' EXIT
cd "$work"

user=()
if [ "$UID" = 0 ]; then
    chown 65534 .
    user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
fi
"${user[@]}" env -i TZ=UTC "$initdb" --pgdata=cluster --username=postgres --auth=reject --no-locale \
    --encoding=UTF8 --no-sync
cp -R cluster "$folder"
chmod -R go+rX "$folder"
