#!/bin/sh
# Usage: check.sh SUITE [NAME]. Runs one check in this guest, or lists the suite's checks.
# A suite defines functions and calls `check`, and nothing else, so the host can list it too.
set -eu
here=$(dirname "$0")
wanted=${2-}

# Usage: check NAME COMMAND... Every guest runs COMMAND, and it must succeed in all.
check() {
    if [ -z "$wanted" ]; then
        echo "$1"
    elif [ "$1" = "$wanted" ]; then
        shift
        "$@"
        exit
    fi
}

# shellcheck source=tests/guest/lib.sh
. "$here/lib.sh"
# shellcheck source=/dev/null
. "$here/suites/$1.sh"
[ -z "$wanted" ] || fail "$1 has no check $wanted"
