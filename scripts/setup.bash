# Set-up steps that the scripts share. Each does nothing if its work is done, and says what it will change first.
# shellcheck disable=SC2034 # The scripts that source this file use its variables.
set -euo pipefail
# Other accounts run what these scripts install.
umask 022

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Not the first python3 on PATH: one under a home folder is unreadable to other accounts.
system_python=/usr/bin/python3
run_packages=(crun uidmap libseccomp2 git python3 python3-venv tzdata)
compile_packages=(gcc libc6-dev)
# Guests use 65,536 ids; see isolation/files/ids.py.
subordinate_ids=65536
PATH=$PATH:/usr/sbin:/sbin
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

say() { printf '==> %s\n' "$*" >&2; }

fail() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 2
}

# The comment at the top of a script is its help.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

as_root() {
    if ((EUID == 0)); then
        "$@"
        return
    fi
    command -v sudo >/dev/null || fail "this step needs root, and sudo is not installed: $*"
    # sudo drops the settings through which pip, npm and apt may reach their mirrors.
    local name kept=()
    for name in $(compgen -e); do
        case ${name^^} in
        PIP_* | NPM_CONFIG_* | PINFOLD_* | *_PROXY | *_CA_* | SSL_CERT_* | CI) kept+=("$name") ;;
        esac
    done
    sudo --preserve-env="$(IFS=,; echo "${kept[*]}")" "$@"
}

# Show a command's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || fail "$* failed:"$'\n'"$output"
}

has_package() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]; }

need_packages() {
    command -v apt-get >/dev/null || fail "this needs Debian or Ubuntu; docs/install.md has the steps for other systems"
    local package missing=()
    for package; do
        has_package "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing with apt: ${missing[*]}"
    as_root true # Any password prompt comes now, while it can be seen.
    # One broken third-party source fails the update, yet the install may still work.
    as_root apt-get -qq update || say "apt-get update failed; going on with the lists at hand"
    quietly as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -y -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}"
}

# need_subordinate_ids ACCOUNT: give it a range of user and group ids above every range in use.
need_subordinate_ids() {
    local account=$1 kind first
    for kind in uid gid; do
        [[ -e /etc/sub$kind ]] || as_root touch "/etc/sub$kind"
        awk -F: -v name="$account" -v id="$(id -u "$account")" -v count=$subordinate_ids \
            '($1 == name || $1 == id) && $3 >= count { found = 1 } END { exit !found }' "/etc/sub$kind" && continue
        first=$(awk -F: 'BEGIN { end = 100000 } $2 + $3 > end { end = $2 + $3 } END { printf "%.0f", end }' "/etc/sub$kind")
        say "Giving $account $subordinate_ids subordinate ${kind}s from $first, in /etc/sub$kind"
        as_root usermod "--add-sub${kind}s" "$first-$((first + subordinate_ids - 1))" "$account"
    done
}

need_venv() {
    [[ -x $1/bin/pip ]] && return
    "$system_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "$system_python is older than 3.11; use Debian 12, Ubuntu 24.04 or later"
    say "Creating a Python environment in $1"
    "$system_python" -m venv "$1"
}

# copy_source FOLDER: the checkout without anything built, so that nothing stale gets into a wheel.
copy_source() {
    mkdir -p "$1"
    tar -C "$checkout" -c --exclude={.git,.venv,./build,./dist,'*.egg-info',__pycache__,'.*_cache',.hypothesis} \
        --exclude={node_modules,pinfold-init} . | tar -C "$1" -x --no-same-owner --no-same-permissions --no-overwrite-dir
}

# build_wheel VENV FOLDER: leave this checkout's wheel in FOLDER, in place of any older one.
build_wheel() (
    say "Building Pinfold"
    source=$(mktemp -d)
    trap 'rm -rf "$source"' EXIT
    copy_source "$source"
    rm -f "$2"/pinfold-*.whl
    quietly "$1/bin/pip" wheel --no-deps --wheel-dir "$2" "$source"
)

# install_wheel VENV FOLDER EXTRAS [PIP OPTION...]: install FOLDER's wheel with the pinned dependencies.
install_wheel() {
    local venv=$1 wheels=("$2"/pinfold-*.whl) extras=$3
    [[ -f ${wheels[0]} && ${#wheels[@]} == 1 ]] || fail "$2 must hold exactly one pinfold-*.whl"
    shift 3
    say "Installing Pinfold and its Python dependencies into $venv"
    local pip=("$venv/bin/pip" install --constraint "$checkout/constraints.txt" "$@")
    # pip keeps an installed package of the same version, however much its code has changed.
    if [[ -e $venv/bin/pinfold ]]; then
        quietly "${pip[@]}" --force-reinstall --no-deps "${wheels[0]}"
    fi
    quietly "${pip[@]}" "${wheels[0]}$extras"
}

apparmor_restricts_namespaces() {
    [[ $(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2>/dev/null) == 1 ]]
}

# install_apparmor_profile NAME PROGRAM: let that one program create user namespaces.
install_apparmor_profile() {
    local profile
    say "Loading the AppArmor profile /etc/apparmor.d/$1 for $2"
    profile=$(<"$checkout/etc/apparmor.d/pinfold")
    as_root tee "/etc/apparmor.d/$1" >/dev/null \
        <<<"${profile/'profile pinfold "/opt/pinfold/bin/pinfold"'/"profile $1 \"$2\""}"
    as_root apparmor_parser --replace "/etc/apparmor.d/$1"
}

# Install the checkout and the development tools where every account can read them, and put them on PATH.
need_development_environment() {
    export PINFOLD_TEST_CACHE=${PINFOLD_TEST_CACHE:-/var/cache/pinfold-test}
    mkdir -p "$PINFOLD_TEST_CACHE"
    exec 9>"$PINFOLD_TEST_CACHE/lock"
    flock --nonblock 9 || { say "Waiting for another run that uses $PINFOLD_TEST_CACHE" && flock 9; }
    need_venv "$PINFOLD_TEST_CACHE/venv"
    build_wheel "$PINFOLD_TEST_CACHE/venv" "$PINFOLD_TEST_CACHE/dist"
    install_wheel "$PINFOLD_TEST_CACHE/venv" "$PINFOLD_TEST_CACHE/dist" '[dev]'
    PATH=$PINFOLD_TEST_CACHE/venv/bin:$PATH
    # Root must leave nothing in a checkout that it may not own.
    export PYTHONDONTWRITEBYTECODE=1 HYPOTHESIS_STORAGE_DIRECTORY=$PINFOLD_TEST_CACHE/hypothesis
}
