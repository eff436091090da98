# The set-up that every script shares. Source it, then call `prepare` or `prepare dev`.
# It sets $root (the checkout) and $venv, puts the environment on PATH, and writes only to stderr.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=${STRETTO_VENV:-$root/.venv}

fail() {
    echo "$*" >&2
    exit 2
}

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

find_python() {
    local name
    for name in python3 python3.15 python; do
        is_supported "$name" && echo "$name" && return
    done
    fail "Stretto needs Python 3.15 or later, and PATH has none. Install it, then try again."
}

# A stamp holds the checkout's path too, because a moved environment no longer works.
is_current() {
    [[ -x $venv/bin/python && -f $venv/.$1 && $(<"$venv/.$1") == "$2" ]]
}

install_packages() {
    local extra=$1 stamp=$2 python target=$root
    [[ $extra == dev ]] && target="$root[dev]"
    python=$(find_python) || exit
    # The lock belongs to descriptor 9, so it lasts until this function returns.
    "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
    is_current "$extra" "$stamp" && return
    echo "Installing Stretto and its libraries into $venv (once)"
    if ! is_current made "$root" || ! is_supported "$venv/bin/python"; then
        "$python" -m venv --clear "$venv" ||
            fail "Can't create $venv. On Debian and Ubuntu, install python3-venv first."
        echo "$root" >"$venv/.made"
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --constraint "$root/constraints.txt" --editable "$target" ||
        fail "pip could not install the libraries; its message is above. Run this again to retry."
    echo "$stamp" | tee "$venv/.runtime" >"$venv/.$extra"
}

prepare() {
    local extra=${1:-runtime} stamp
    if [[ -n ${STRETTO_VENV:-} ]]; then
        [[ -x $venv/bin/python ]] || fail "STRETTO_VENV is $venv, which has no bin/python."
        venv=$(CDPATH='' cd -- "$venv" && pwd)
    else
        stamp="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
        is_current "$extra" "$stamp" || install_packages "$extra" "$stamp" >&2 9>"$root/.venv.lock"
    fi
    export PATH="$venv/bin:$PATH"
}

# Tests change HOME, and would each install Temporal again if it were not on PATH.
prepare_temporal() {
    local binary
    binary=$(python -P -c 'from stretto.workers.local_server.binary import *; print(temporal_binary())') || exit
    export PATH="$PATH:${binary%/*}"
}
