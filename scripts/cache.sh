# shellcheck shell=bash
# The cache of slow builds, kept outside the checkout so that a clean clone reuses it.

cache_root() {
    printf '%s\n' "${CFX_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/cfx}"
}

# cached NAME KEY BUILDER: prints the folder that `BUILDER FOLDER` filled for KEY, building it first
# if need be. The marker is written last, so an interrupted build is never reused. A builder that leaves
# a SHA256SUMS has it checked at each use, and runs again if a file has changed. With CFX_ONLY_CACHED set,
# it fails instead of building.
cached() {
    local name=$1 key=$2 builder=$3 folder
    folder=$(realpath -m "$(cache_root)")/$name-$(printf '%s' "$key" | sha256sum | cut -c1-16)
    mkdir -p "$(cache_root)"
    (
        if ! flock -n 9; then
            [ -e "$folder/.complete" ] || echo "cfx: another process is building $name once, into $folder" >&2
            flock 9
        fi
        if [[ -e $folder/.complete && -e $folder/SHA256SUMS ]] && ! is_intact "$folder"; then
            echo "cfx: the cached $name in $folder is damaged" >&2
            rm "$folder/.complete"
        fi
        if [ ! -e "$folder/.complete" ]; then
            [ -z "${CFX_ONLY_CACHED:-}" ] || exit 1
            echo "cfx: building $name once, into $folder" >&2
            rm -rf "$folder"
            mkdir "$folder"
            # A plain command, because bash ignores `set -e` in whatever an `if` or `||` tests.
            set +e
            (set -e; "$builder" "$folder") >"$folder.log" 2>&1 9>&-
            status=$?
            set -e
            if [ "$status" -ne 0 ]; then
                tail -n 30 "$folder.log" >&2
                echo "cfx: building $name failed; the whole log is $folder.log" >&2
                exit "$status"
            fi
            touch "$folder/.complete"
        fi
        printf '%s\n' "$folder"
    ) 9>"$folder.lock"
}

# A BUILDER that calls `build`. Makefiles refuse a tree whose path has spaces or colons, and other signs may
# reach their shell commands.
build_anywhere() {
    if [[ $1 != *[!A-Za-z0-9/._-]* ]]; then
        build "$1"
        return
    fi
    plain=$(mktemp -d /var/tmp/cfx-build.XXXXXX)
    trap 'rm -rf "$plain"' EXIT
    build "$plain"
    mv "$plain"/* "$1"
}

is_intact() {
    (cd "$1" && sha256sum --check --strict --status SHA256SUMS 2>/dev/null)
}

# sha256_of FILE: as `sha256sum <FILE`, for a large file that seldom changes. Any change moves its ctime.
sha256_of() {
    local hashed=$1 folder
    folder=$(cached sha256 "$(stat --dereference --format '%d %i %s %z' "$hashed")" write_sha256)
    cat "$folder/sum"
}

write_sha256() {
    sha256sum <"$hashed" >"$1/sum"
}
