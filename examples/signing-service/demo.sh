#!/usr/bin/env bash
# Takes the signing service through staging into a production guest, and checks a signature from it.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cfxctl=$(realpath -e "${CFXCTL:-$here/../../target/release/cfxctl}")
work=$(mktemp -d)
export CFX_STATE_DIR=$work/state
cd "$work"

clean_up() {
    if [ -d "$CFX_STATE_DIR/guests/signer" ]; then
        show stop signer
    fi
    rm -rf "$work"
}
trap clean_up EXIT

show() {
    printf '\n$ cfxctl %s\n' "$*"
    "$cfxctl" "$@"
}

echo "Building a signing service from Debian's packages, with one throwaway key for each stage"
"$here/build-image.sh" image
cp "$here/workload.toml" .
for stage in staging production; do
    openssl genpkey -algorithm ed25519 -out "$stage-key.pem"
done
openssl pkey -in production-key.pem -pubout -out public-key.pem

show firmware build --out firmware
export CFX_FIRMWARE=$work/firmware/OVMF.fd
show harden --workload workload.toml
skopeo copy --quiet oci:workload.release/image:hardened oci-archive:hardened.tar
echo "skopeo accepts the hardened image"
show enroll vm signer --workload workload.toml
port=$("$cfxctl" status signer | grep -o '127\.0\.0\.1:[0-9]*' | cut -d: -f2)

printf 'a message that staging never saw' >message
printf '\nAsking 127.0.0.1:%s to sign "%s"\n' "$port" "$(cat message)"
exec 3<>"/dev/tcp/127.0.0.1/$port"
printf '%s\n' "$(cat message)" >&3
timeout 300 cat <&3 >signature
exec 3<&-
od -An -v -tx1 -w32 signature | tr -d ' '
if ! openssl pkeyutl -verify -rawin -pubin -inkey public-key.pem -in message -sigfile signature; then
    show logs signer
    exit 1
fi
