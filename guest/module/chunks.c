// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Listing a large MR in chunks of 2 MiB. Chunks follow the process's addresses,
 * as its huge pages do, so that each of those takes one entry and no table.
 */

#include <linux/mm.h>

#include "driver.h"

#define CHUNK_PAGES PVRDMAD_TABLE_ENTRIES

/* The chunk that is being filled. Places count its pages. */
struct open_chunk {
	u64 *entry;
	u64 *table;		/* NULL while it is contiguous */
	u32 first_place;
	u32 next_place;
};

static u64 address_if_contiguous(const struct open_chunk *chunk, u32 place)
{
	return *chunk->entry - PVRDMAD_CONTIGUOUS_CHUNK +
	       (u64)(place - chunk->first_place) * PAGE_SIZE;
}

static int add_table(struct open_chunk *chunk)
{
	chunk->table = (u64 *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
	if (!chunk->table)
		return -ENOMEM;
	for (u32 place = chunk->first_place; place < chunk->next_place; place++)
		chunk->table[place] = address_if_contiguous(chunk, place);
	*chunk->entry = virt_to_phys(chunk->table);
	return 0;
}

/* Adds adjacent pages, no more than the chunk has room for. */
static int add_run(struct vpr_directory *chunks, struct open_chunk *chunk,
		     u64 address, u32 count)
{
	int err = 0;

	if (!chunk->entry) {
		err = vpr_directory_append(chunks, address | PVRDMAD_CONTIGUOUS_CHUNK);
		chunk->entry = vpr_directory_entry(chunks, chunks->count - 1);
		chunk->first_place = chunk->next_place;
	} else if (!chunk->table &&
		   address != address_if_contiguous(chunk, chunk->next_place)) {
		err = add_table(chunk);
	}
	if (err)
		return err;

	for (u32 i = 0; chunk->table && i < count; i++)
		chunk->table[chunk->next_place + i] = address + (u64)i * PAGE_SIZE;
	chunk->next_place += count;
	if (chunk->next_place == CHUNK_PAGES) {
		*chunk = (struct open_chunk){};
		cond_resched();
	}
	return 0;
}

/* How many pages into its first chunk the memory starts */
u32 vpr_chunks_lead(const struct ib_umem *umem)
{
	return umem->address / PAGE_SIZE % CHUNK_PAGES;
}

/* The caller frees `chunks`, after a failure too. */
int vpr_chunks_of_umem(struct vpr_directory *chunks, struct ib_umem *umem)
{
	struct open_chunk chunk = { .next_place = vpr_chunks_lead(umem) };
	struct scatterlist *run;
	unsigned int i;
	int err;

	err = vpr_directory_alloc(chunks, DIV_ROUND_UP(chunk.next_place + ib_umem_num_pages(umem),
						       CHUNK_PAGES));
	if (err)
		return err;
	for_each_sg(vpr_umem_list(umem), run, vpr_umem_mapped(umem), i) {
		u64 address = sg_dma_address(run);
		u32 left = sg_dma_len(run) / PAGE_SIZE;

		while (left) {
			u32 count = min_t(u32, left, CHUNK_PAGES - chunk.next_place);

			err = add_run(chunks, &chunk, address, count);
			if (err)
				return err;
			address += (u64)count * PAGE_SIZE;
			left -= count;
		}
	}
	return 0;
}

void vpr_chunks_free(struct vpr_directory *chunks)
{
	for (u32 i = 0; i < chunks->count; i++) {
		u64 entry = *vpr_directory_entry(chunks, i);

		if (!(entry & PVRDMAD_CONTIGUOUS_CHUNK))
			free_page((unsigned long)phys_to_virt(entry));
	}
	vpr_directory_free(chunks);
}
