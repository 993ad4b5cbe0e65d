# SPDX-License-Identifier: MIT OR GPL-2.0-only
ifndef RDMA_CORE
$(error set RDMA_CORE to the unpacked source of the installed rdma-core)
endif
OUT ?= build
CFLAGS ?= -O2 -g
LIBDIR ?= /usr/lib/$(shell $(CC) -print-multiarch)
SYSCONFDIR ?= /etc

NAME := virtio_pvrdma
SOURCE := $(abspath $(RDMA_CORE))
PRIVATE_ABI := $(shell sed -n 's/^set(IBVERBS_PABI_VERSION "\(.*\)")/\1/p' $(SOURCE)/CMakeLists.txt)
ifeq ($(PRIVATE_ABI),)
$(error $(RDMA_CORE) is not an rdma-core source tree)
endif
LIBRARY := $(OUT)/lib$(NAME)-rdmav$(PRIVATE_ABI).so
INCLUDE := $(OUT)/rdma-core-include

# Usage: $(call have,MACRO,NAME). Whether the installed library's header has that name.
have = $(shell $(CC) $(CFLAGS) -E -include infiniband/verbs.h -x c /dev/null | grep -qw $(2) && \
	echo -DHAVE_$(1))

.PHONY: all install clean
all: $(LIBRARY)

$(LIBRARY): $(wildcard *.[ch] ../include/*.h) $(INCLUDE)/config.h
	$(CC) $(CFLAGS) -std=gnu11 -D_GNU_SOURCE -Wall -Werror -I../include \
		$(call have,WR_FLUSH,wr_flush) $(call have,WR_ATOMIC_WRITE,wr_atomic_write) \
		-isystem $(INCLUDE) -fPIC -fvisibility=hidden -shared -Wl,-z,defs \
		$(LDFLAGS) -o $@ *.c -libverbs -lpthread

# The private headers, arranged as rdma-core's own build would arrange them. The public ones are
# the installed library's: their structs grow, within ours, while the private ABI keeps its number.
$(INCLUDE)/config.h: $(SOURCE)/CMakeLists.txt
	rm -rf $(INCLUDE)
	mkdir -p $(INCLUDE)/infiniband $(INCLUDE)/kernel-abi
	ln -s $(SOURCE)/ccan $(SOURCE)/util $(SOURCE)/kernel-headers/rdma $(INCLUDE)
	ln -s $(patsubst %,$(SOURCE)/libibverbs/%.h,cmd_ioctl driver kern-abi) $(INCLUDE)/infiniband
	python3 $(SOURCE)/buildlib/make_abi_structs.py \
		$(INCLUDE)/rdma/ib_user_verbs.h $(INCLUDE)/kernel-abi/ib_user_verbs.h
	{ grep '^#define HAVE_' $(SOURCE)/buildlib/config.h.in; \
		echo '#define IBVERBS_PABI_VERSION $(PRIVATE_ABI)'; } > $@

install: $(LIBRARY)
	install -D -m 644 -t $(DESTDIR)$(LIBDIR)/libibverbs $(LIBRARY)
	install -d $(DESTDIR)$(SYSCONFDIR)/libibverbs.d
	echo 'driver $(NAME)' > $(DESTDIR)$(SYSCONFDIR)/libibverbs.d/$(NAME).driver

clean:
	rm -rf $(LIBRARY) $(INCLUDE)
