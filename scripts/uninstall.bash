# What scripts/install --uninstall does. Each step passes over what is not there, so it can be run again.
# shellcheck disable=SC2154 # scripts/install sets prefix and kept_token.

worker_state=/var/lib/pinfold.worker

# remove_units PURGE PATTERN...: stop the units, and remove their files. PURGE takes their drop-ins too.
remove_units() {
    local purge=$1 pattern loaded=()
    shift
    if [[ -d /run/systemd/system ]]; then
        local listed
        listed=$(systemctl list-units --all --plain --no-legend "$@")
        mapfile -t loaded < <(awk '$2 == "loaded" { print $1 }' <<<"$listed")
    fi
    if ((${#loaded[@]})); then
        say "Stopping ${loaded[*]}; their guests end"
        # In one transaction, so that no socket starts its service again.
        systemctl stop "${loaded[@]}"
        systemctl reset-failed "${loaded[@]}" 2>/dev/null || true # Those that had not failed may be unloaded by now.
    fi
    for pattern; do
        # shellcheck disable=SC2086 # The pattern is a glob.
        rm -f /etc/systemd/system/{,*.wants/}$pattern
        # shellcheck disable=SC2086
        [[ -z $purge ]] || rm -rf /etc/systemd/system{,.control}/$pattern.d
    done
    [[ ! -d /run/systemd/system ]] || systemctl daemon-reload
}

# A folder that is a mount point is emptied and stays. Nothing that is mounted inside one is touched.
delete_folders() {
    local folder
    for folder; do
        [[ -e $folder ]] || continue
        say "Deleting $folder"
        rm -rf --one-file-system "$folder" || [[ -z $(ls -A "$folder") ]] ||
            fail "could not empty $folder; unmount what is mounted in it, and run this again"
    done
}

uninstall_worker() {
    remove_units "$1" pinfold-worker.service
    if [[ $1 ]]; then
        delete_folders $worker_state
        rm -f "$kept_token"
    else
        echo "Its state and join token are kept; --purge deletes them."
    fi
    echo "The worker's service is removed. On the daemon's host, \`pinfold worker remove NAME\` revokes its token."
    echo "To remove the program too, and any daemon here, run this without --worker."
}

uninstall_all() {
    remove_units "$1" pinfold{,@\*}.{socket,service} pinfold-{worker,nats}.service pinfold.slice
    if [[ -e /etc/apparmor.d/pinfold ]]; then
        apparmor_parser --remove /etc/apparmor.d/pinfold 2>/dev/null || true # It may not be loaded.
    fi
    [[ $(readlink /usr/local/bin/pinfold) != "$prefix/bin/pinfold" ]] || rm /usr/local/bin/pinfold
    rm -f /etc/{sysusers,tmpfiles}.d/pinfold.conf /etc/apparmor.d/pinfold
    delete_folders "$prefix" /run/pinfold
    if [[ -z $1 ]]; then
        echo "Pinfold is removed. Its state in /var/lib, /etc/pinfold and the account pinfold are kept; --purge deletes them."
        return
    fi

    # An instance is known by its config. Another folder of a like name may be somebody's backup.
    local config
    for config in /etc/pinfold/*.toml; do
        [[ ! -e $config ]] || delete_folders "/var/lib/pinfold-$(basename "$config" .toml)"
    done
    delete_folders /var/lib/pinfold $worker_state /var/lib/pinfold.nats /etc/pinfold
    if getent passwd pinfold >/dev/null; then
        say "Deleting the account pinfold, with its subordinate ids"
        userdel pinfold
    fi
    ! getent group pinfold >/dev/null || groupdel pinfold
    echo "Pinfold is removed, with its state and config."
}
