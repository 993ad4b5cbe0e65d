// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The pages in which the device keeps its state, so that it outlives the
 * daemon and moves with the VM. The driver never looks into them.
 */

#include <linux/gfp.h>

#include "driver.h"

static_assert(PVRDMAD_MAX_SAVED_PAGES <= PVRDMAD_TABLE_ENTRIES * PVRDMAD_TABLE_ENTRIES,
	      "one page lists all tables");

#define FIRST_PAGES 16
/* The device reads the whole directory each time, so steps grow with it. */
#define GROWTH_DIVISOR 4

/* Adds pages, and says where all of them are. The caller sends `request`. */
int vpr_saved_grow(struct vpr_dev *dev, struct pvrdmad_keep_state *request)
{
	struct vpr_directory *directory = &dev->saved;
	u32 before = directory->count;
	u32 wanted = min_t(u32, before + max_t(u32, before / GROWTH_DIVISOR, FIRST_PAGES),
			   PVRDMAD_MAX_SAVED_PAGES);

	if (!directory->tables && vpr_directory_alloc(directory, PVRDMAD_TABLE_ENTRIES))
		return -ENOMEM;
	while (directory->count < wanted) {
		/* Reclaim may write to a disk whose driver needs the command mutex. */
		void *page = (void *)get_zeroed_page(GFP_NOIO | __GFP_NOWARN);

		if (!page)
			break;
		if (directory->count < directory->capacity) {
			vpr_directory_append(directory, virt_to_phys(page));
		} else {
			directory->tables[directory->capacity / PVRDMAD_TABLE_ENTRIES] =
				virt_to_phys(page);
			directory->capacity += PVRDMAD_TABLE_ENTRIES;
		}
	}
	*request = (struct pvrdmad_keep_state){
		.pdir_dma = vpr_directory_address(directory),
		.nchunks = directory->count,
	};
	return directory->count > before ? 0 : -ENOMEM;
}

/* The device has been reset, and so has let go of them. */
void vpr_saved_free(struct vpr_dev *dev)
{
	struct vpr_directory *directory = &dev->saved;

	for (u32 i = 0; i < directory->count; i++)
		free_page((unsigned long)phys_to_virt(*vpr_directory_entry(directory, i)));
	vpr_directory_free(directory);
}

/* The device has read `directory`. A later one may have to read it again. */
void vpr_directory_was_read(struct vpr_dev *dev, struct vpr_directory *directory)
{
	if (!(dev->features & PVRDMAD_FEATURE_SAVED_STATE) ||
	    directory->count <= PVRDMAD_SAVED_PAGE_LIST)
		vpr_directory_free(directory);
}
