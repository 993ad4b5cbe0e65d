// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Page directories and the memory of rings. Probing has checked that DMA
 * addresses are physical, so our own pages need no mapping.
 */

#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "driver.h"

static u64 *alloc_addresses(size_t count)
{
	return (u64 *)__get_free_pages(GFP_KERNEL_ACCOUNT | __GFP_ZERO,
				       get_order(count * sizeof(u64)));
}

static u32 table_count(const struct vpr_directory *directory)
{
	return DIV_ROUND_UP(directory->capacity, PVRDMAD_TABLE_ENTRIES);
}

int vpr_directory_alloc(struct vpr_directory *directory, size_t pages)
{
	if (!pages || pages > INT_MAX)
		return -EINVAL;
	*directory = (struct vpr_directory){ .capacity = pages };
	directory->tables = alloc_addresses(table_count(directory));
	if (!directory->tables)
		return -ENOMEM;

	for (u32 i = 0; i < table_count(directory); i++) {
		u64 *table = alloc_addresses(PVRDMAD_TABLE_ENTRIES);

		if (!table) {
			vpr_directory_free(directory);
			return -ENOMEM;
		}
		directory->tables[i] = virt_to_phys(table);
	}
	return 0;
}

/* Does nothing to a directory that is zeroed or already freed. */
void vpr_directory_free(struct vpr_directory *directory)
{
	u64 *tables = directory->tables;

	if (!tables)
		return;
	for (u32 i = 0; i < table_count(directory) && tables[i]; i++)
		free_page((unsigned long)phys_to_virt(tables[i]));
	free_pages((unsigned long)tables, get_order(table_count(directory) * sizeof(u64)));
	*directory = (struct vpr_directory){};
}

u64 *vpr_directory_entry(const struct vpr_directory *directory, u32 index)
{
	u64 *table = phys_to_virt(directory->tables[index / PVRDMAD_TABLE_ENTRIES]);

	return &table[index % PVRDMAD_TABLE_ENTRIES];
}

int vpr_directory_append(struct vpr_directory *directory, u64 page)
{
	if (directory->count == directory->capacity)
		return -ENOMEM;
	*vpr_directory_entry(directory, directory->count++) = page;
	return 0;
}

u64 vpr_directory_address(const struct vpr_directory *directory)
{
	return virt_to_phys(directory->tables);
}

int vpr_directory_of_umem(struct vpr_directory *directory, struct ib_umem *umem)
{
	int err = vpr_directory_alloc(directory, ib_umem_num_pages(umem));
	struct sg_dma_page_iter page;

	if (err)
		return err;
	for_each_sg_dma_page(vpr_umem_list(umem), &page, vpr_umem_mapped(umem), 0)
		vpr_directory_append(directory, sg_page_iter_dma_address(&page));
	return 0;
}

static int pin_user_ring(struct vpr_ring *ring, struct vpr_dev *dev,
			 struct ib_udata *udata, u32 pages)
{
	struct pvrdmad_create_ring_in in;
	struct ib_umem *umem;

	if (udata->inlen < sizeof(in))
		return -EINVAL;
	if (ib_copy_from_udata(&in, udata, sizeof(in)))
		return -EFAULT;
	if (!PAGE_ALIGNED(in.address))
		return -EINVAL;

	umem = ib_umem_get_va(&dev->ib, in.address, (size_t)pages * PAGE_SIZE,
			      IB_ACCESS_LOCAL_WRITE);
	if (IS_ERR(umem))
		return PTR_ERR(umem);
	ring->umem = umem;
	return vpr_directory_of_umem(&ring->directory, umem);
}

static int alloc_kernel_ring(struct vpr_ring *ring, u32 pages)
{
	int err = vpr_directory_alloc(&ring->directory, pages);

	if (err)
		return err;
	ring->kernel = vzalloc((size_t)pages * PAGE_SIZE);
	if (!ring->kernel)
		return -ENOMEM;
	for (size_t i = 0; i < pages; i++)
		vpr_directory_append(&ring->directory,
				     PFN_PHYS(vmalloc_to_pfn(ring->kernel + i * PAGE_SIZE)));
	return 0;
}

/* Takes the pages of the process that udata comes from, or else allocates. */
int vpr_ring_get(struct vpr_ring *ring, struct vpr_dev *dev,
		 struct ib_udata *udata, u32 pages)
{
	int err = udata ? pin_user_ring(ring, dev, udata, pages) :
			  alloc_kernel_ring(ring, pages);

	if (err)
		vpr_ring_put(ring);
	return err;
}

void *vpr_ring_page0(const struct vpr_ring *ring)
{
	static_assert(!IS_ENABLED(CONFIG_HIGHMEM), "user pages must be addressable");

	return ring->kernel ?: sg_virt(vpr_umem_list(ring->umem));
}

void vpr_ring_put(struct vpr_ring *ring)
{
	vpr_directory_free(&ring->directory);
	ib_umem_release(ring->umem);
	vfree(ring->kernel);
}
