"""The statistics of several pools as one."""

from dataclasses import replace

from gpupool.protocol.stats import BatchStats, PoolStats, mean_rows_of, sum_counts


def with_outdated(new: PoolStats, old: PoolStats) -> PoolStats:
    """Adds to a shared pool's statistics those of an outdated pool that still serves some of its residents."""
    sizes = sum_counts(new.batches.sizes, old.batches.sizes)
    count = sum(sizes.values())
    padding = sum(each.padding_share * each.count for each in (new.batches, old.batches)) / max(count, 1)
    both = {name: each.plus(old.by_resident[name]) for name, each in new.by_resident.items() if name in old.by_resident}
    return replace(
        new,
        workers=old.workers + new.workers,
        residents=[name for name in old.residents if name not in new.residents] + new.residents,
        latency={rank: max(new.latency.get(rank, 0), old.latency.get(rank, 0)) for rank in new.latency | old.latency},
        batches=BatchStats(
            count,
            mean_rows_of(sizes),
            sizes,
            padding,
            new.batches.failed_checks + old.batches.failed_checks,
            new.batches.too_large + old.batches.too_large,
        ),
        by_resident=old.by_resident | new.by_resident | both,
        failed_residents=old.failed_residents | new.failed_residents,
        queued=new.queued + old.queued,
        running=new.running + old.running,
        completed=new.completed + old.completed,
        failed=new.failed + old.failed,
        restarts=new.restarts + old.restarts,
    )
