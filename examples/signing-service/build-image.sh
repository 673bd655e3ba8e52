#!/usr/bin/env bash
# build-image.sh LAYOUT: builds the signing service as a new OCI layout. Its programs are those of this
# machine's Debian packages (ucspi-tcp, dash, coreutils, openssl), unchanged.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
layout=${1:?usage: build-image.sh LAYOUT}
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
umask 022
chmod 755 "$root"

"$here/../../images/copy-programs.sh" "$root" /usr/bin/{tcpserver,sh,rm,openssl}
install -D "$here/sign" "$root/usr/local/bin/sign"
install -d -m 1777 "$root/tmp"
"$here/../../images/pack-image.sh" "$root" "$layout" '{
    "User": "65534:65534",
    "Cmd": ["tcpserver", "-H", "-R", "-l", "0", "0.0.0.0", "7000", "sign"],
    "Env": ["PATH=/usr/local/bin:/usr/bin"],
    "ExposedPorts": {"7000/tcp": {}}
}'
