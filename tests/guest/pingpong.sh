#!/bin/sh
# One ping-pong between two guests.
exec sh /share/check.sh pingpong rc-polling
