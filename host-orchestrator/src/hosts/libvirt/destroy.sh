# shellcheck shell=sh
# Arguments: URI POOL DOMAIN. Ends the domain, removes its volumes, and succeeds if neither is left.
# It is a script because a janitor has to run it after cfxctl has been killed.
uri=$1 pool=$2 domain=$3 doubt=no

ask() {
    timeout --foreground 120 virsh --quiet --connect "$uri" "$@" </dev/null
}

end_domain() {
    ask destroy --domain "$domain" >/dev/null 2>&1 && return
    running=$(ask list --name) || exit
    if printf '%s\n' "$running" | grep -qxF -e "$domain"; then
        ask destroy --domain "$domain" || exit
    fi
}

volumes() {
    table=$(ask vol-list --pool "$pool") || exit
    printf '%s\n' "$table" | while read -r volume _; do
        case $volume in "$domain".*) echo "$volume" ;; esac
    done
}

end_domain
# This finds the parts that virtlogd has split off a long console. A busy pool refuses it.
ask pool-refresh --pool "$pool" >/dev/null 2>&1
left=$(volumes) || exit
for volume in $left; do
    # Another cfxctl may have been faster, so only what is left afterwards counts.
    ask vol-delete --pool "$pool" --vol "$volume" || doubt=yes
done
# A request to start the domain may have been under way. Without its kernel no later one can succeed.
end_domain
[ "$doubt" = no ] || { left=$(volumes) && [ -z "$left" ]; }
