# shellcheck shell=sh
# Real guests on the verbs backend. They may be nested, and slow, so the checks are few.

check rc-pingpong pingpong rc --size 16384 --events
check rping rping_to "$SERVER"
