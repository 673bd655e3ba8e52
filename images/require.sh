# shellcheck shell=bash

# require WHAT PACKAGE:PROOF...: exits unless every proof, a command or an absolute path, is there. With
# CFX_ONLY_REQUIRE set it exits either way, which is how `cfxctl doctor` asks.
require() {
    local what=$1 need proof missing=()
    shift
    for need; do
        proof=${need#*:}
        [[ $proof == /* && -r $proof ]] || command -v "$proof" >/dev/null || missing+=("${need%%:*}")
    done
    if [ "${#missing[@]}" -gt 0 ]; then
        echo "building $what needs more packages; as root, run: apt-get install ${missing[*]}" >&2
        exit 2
    fi
    [ -z "${CFX_ONLY_REQUIRE:-}" ] || exit 0
}
