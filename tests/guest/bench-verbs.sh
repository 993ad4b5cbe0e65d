#!/bin/sh
# Runs the benchmarks of the verbs backend that MEASURE names, in a guest that plays a host.
# shellcheck disable=SC2086 # one word for each benchmark
exec "$PROGRAMS/verbs" --ib-device rxe0 $MEASURE
