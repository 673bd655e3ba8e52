#!/usr/bin/env bash
# pack-image.sh ROOT LAYOUT CONFIG: writes a new OCI layout whose one layer holds ROOT's files, owned by
# root. CONFIG is the JSON object that says how the image is run.
set -euo pipefail
root=$1 layout=$2 run=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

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
  "config": $run,
  "rootfs": {"type": "layers", "diff_ids": ["$(digest <"$work/layer")"]}
}
JSON
)
manifest=$(blob manifest.v1+json <<<"{\"schemaVersion\": 2, \"config\": $config, \"layers\": [$layer]}")
echo "{\"schemaVersion\": 2, \"manifests\": [$manifest]}" >"$layout/index.json"
echo '{"imageLayoutVersion": "1.0.0"}' >"$layout/oci-layout"
