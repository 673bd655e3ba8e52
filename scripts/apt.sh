# shellcheck shell=bash
# Debian's archive, reached through the mirror that this system uses.

# The code name of this system's release.
release() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}

mirror() {
    # shellcheck disable=SC2016 # apt expands the field.
    apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $(release)" \
        'Component: main' 'Identifier: Packages' | sed -n 1p
}

# private_apt FOLDER 'TYPE URI SUITE'...: sets the array `apt` to an apt-get with those sources alone, and
# fetches their lists into FOLDER. It needs no root, and leaves the system's settings alone.
private_apt() {
    local folder=$1 source type uri suite
    shift
    if [ -z "$(mirror)" ]; then
        echo "apt's sources name no mirror of Debian" >&2
        return 1
    fi
    mkdir -p "$folder"/{none,lists/partial}
    for source; do
        read -r type uri suite <<<"$source"
        echo "$type [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $uri $suite main"
    done >"$folder/sources.list"
    apt=(
        apt-get -q -o "Dir::Etc::SourceList=$folder/sources.list" -o "Dir::Etc::SourceParts=$folder/none"
        -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o "APT::Sandbox::User=$(id -un)"
    )
    "${apt[@]}" --error-on=any update
}
