#!/usr/bin/env bash
# build-initramfs.sh AGENT OUTPUT: packs the guest agent, as PID 1, with Debian's crun, nft and mke2fs. The
# same agent and packages give the same bytes, whoever builds them and when.
set -euo pipefail
images=$(cd "$(dirname "$0")" && pwd)
agent=$1 output=$2
# shellcheck source=images/require.sh
. "$images/require.sh"
require "the guests' initramfs" crun:/usr/bin/crun nftables:/usr/sbin/nft e2fsprogs:/usr/sbin/mke2fs cpio:cpio

root=$(mktemp -d "$output.XXXXXX")
trap 'rm -rf "$root"' EXIT
bash "$images/copy-programs.sh" "$root" /usr/bin/crun /usr/sbin/nft /usr/sbin/mke2fs
install -m 755 "$agent" "$root/init"
chmod -R u=rwX,go=rX,a-s "$root"
find "$root" -exec touch --no-dereference --date @0 {} +
(cd "$root" && find . | LC_ALL=C sort |
    cpio --create --quiet --format newc --owner +0:+0 --reproducible) >"$output"
