/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Work that runs only between its start and its stop, whoever still queues it.
 * Linux has disable_work() for this, but only since 6.10.
 */
#ifndef VPR_TASK_H
#define VPR_TASK_H

#include <linux/spinlock.h>
#include <linux/workqueue.h>

struct vpr_task {
	struct work_struct work;
	spinlock_t lock;
	bool started;
};

#define vpr_task_init(task, function) do {	\
	INIT_WORK(&(task)->work, function);	\
	spin_lock_init(&(task)->lock);		\
} while (0)

static inline void vpr_task_start(struct vpr_task *task)
{
	guard(spinlock_irqsave)(&task->lock);
	task->started = true;
}

static inline void vpr_task_queue(struct vpr_task *task)
{
	guard(spinlock_irqsave)(&task->lock);
	if (task->started)
		schedule_work(&task->work);
}

static inline void vpr_task_stop(struct vpr_task *task)
{
	scoped_guard(spinlock_irqsave, &task->lock)
		task->started = false;
	cancel_work_sync(&task->work);
}

#endif
