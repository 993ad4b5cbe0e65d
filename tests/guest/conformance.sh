#!/bin/sh
# Runs the conformance suite in a guest that plays a host with rxe, without the cases that
# $PROGRAMS/skipped names.
set -eu

# shellcheck disable=SC2046 # one word for each case
"$PROGRAMS/conformance" --test-threads 1 --exact $(sed 's/^/--skip=/' "$PROGRAMS/skipped")
