#!/bin/sh
# mmdebstrap setup hook: adds backports and sources, on the mirror that mmdebstrap chose.
set -eu
list=$1/etc/apt/sources.list
main=$(grep -m 1 ' trixie main' "$list")
{
    echo "$main" | sed 's/ trixie / trixie-backports /'
    echo "$main" | sed 's/^deb /deb-src /'
} >>"$list"
