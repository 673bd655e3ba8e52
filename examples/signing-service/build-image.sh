#!/usr/bin/env bash
# build-image.sh LAYOUT: builds the signing service as a new OCI layout. Its programs are those of this
# machine's Debian packages (ucspi-tcp, dash, coreutils, openssl), unchanged.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
layout=${1:?usage: build-image.sh LAYOUT}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
root=$work/root

"$here/../../images/copy-programs.sh" "$root" /usr/bin/{tcpserver,sh,rm,openssl}
install -D "$here/sign" "$root/usr/local/bin/sign"
install -d -m 1777 "$root/tmp"
tar --create --file "$work/layer" --directory "$root" --sort name --mtime @0 \
    --owner 0 --group 0 --numeric-owner .

digest() {
    printf 'sha256:%s' "$(sha256sum | cut -d' ' -f1)"
}

# blob TYPE: stores its input in the layout, and prints the descriptor.
blob() {
    local file name
    file=$(mktemp -p "$work")
    cat >"$file"
    name=$(digest <"$file")
    install -m 644 "$file" "$layout/blobs/${name/://}"
    printf '{"mediaType": "application/vnd.oci.image.%s", "digest": "%s", "size": %s}' \
        "$1" "$name" "$(stat -c %s "$file")"
}

mkdir -p "$layout/blobs/sha256"
layer=$(gzip --no-name <"$work/layer" | blob layer.v1.tar+gzip)
config=$(blob config.v1+json <<JSON
{
  "os": "linux",
  "architecture": "amd64",
  "config": {
    "User": "65534:65534",
    "Cmd": ["tcpserver", "-H", "-R", "-l", "0", "0.0.0.0", "7000", "sign"],
    "Env": ["PATH=/usr/local/bin:/usr/bin"],
    "ExposedPorts": {"7000/tcp": {}}
  },
  "rootfs": {"type": "layers", "diff_ids": ["$(digest <"$work/layer")"]}
}
JSON
)
manifest=$(blob manifest.v1+json <<<"{\"schemaVersion\": 2, \"config\": $config, \"layers\": [$layer]}")
echo "{\"schemaVersion\": 2, \"manifests\": [$manifest]}" >"$layout/index.json"
echo '{"imageLayoutVersion": "1.0.0"}' >"$layout/oci-layout"
