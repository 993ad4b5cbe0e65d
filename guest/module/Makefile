# SPDX-License-Identifier: MIT OR GPL-2.0-only
KDIR ?= /lib/modules/$(shell uname -r)/build
OUT ?= build

# Kbuild writes next to the sources, so it works on copies.
STAGE := $(abspath $(OUT))/module-objects

.PHONY: all clean
all:
	mkdir -p $(STAGE)
	@# Kbuild builds every source that it finds, even one that is gone from here.
	rm -f $(STAGE)/*.[ch]
	cp --preserve=timestamps Kbuild *.c *.h ../include/*.h $(STAGE)
	$(MAKE) -C $(KDIR) M=$(STAGE) modules
	cp --preserve=timestamps $(STAGE)/virtio_pvrdma.ko $(OUT)

clean:
	rm -rf $(STAGE) $(OUT)/virtio_pvrdma.ko
