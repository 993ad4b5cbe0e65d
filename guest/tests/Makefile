# SPDX-License-Identifier: MIT OR GPL-2.0-only
OUT ?= build
CFLAGS ?= -O2 -g

PROGRAMS := $(patsubst %.c,$(OUT)/%,$(wildcard verbs-*.c))

.PHONY: all clean
all: $(PROGRAMS)

$(OUT)/%: %.c rig.c rig.h
	mkdir -p $(OUT)
	$(CC) $(CFLAGS) -std=gnu11 -Wall -Werror $(LDFLAGS) -o $@ $< rig.c -libverbs

clean:
	rm -f $(PROGRAMS)
