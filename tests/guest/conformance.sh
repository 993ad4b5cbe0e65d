#!/bin/sh
# Runs the test program $SUITE in guests that play hosts with rxe, without the cases that
# $PROGRAMS/skipped names. Guest 1 runs the cases; guest 2, if there is one, is their agent.
set -eu
# shellcheck source=tests/guest/lib.sh
. /share/lib.sh

if [ "$GUEST" = 2 ]; then
    CONFORMANCE_AGENT=1 CONFORMANCE_HOSTS=192.0.2.2,192.0.2.1 "$PROGRAMS/$SUITE" &
    await tcp_listens
    exec lab-barrier
fi
if [ -n "${ADAPTER_LAYER:-}" ]; then
    cc -Wall -Werror -shared -fPIC /share/adapters/layer.c -o "$ADAPTER_LAYER"
fi
lab-barrier
[ -z "${ADAPTER:-}" ] || export LD_PRELOAD="$ADAPTER_LAYER"
# shellcheck disable=SC2046 # one word for each case
"$PROGRAMS/$SUITE" --test-threads 1 --exact $(sed 's/^/--skip=/' "$PROGRAMS/skipped")
