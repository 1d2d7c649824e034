"""Packs intermediate tensors so that those whose lives do not overlap share memory."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from vkaccel.lowering.limits import DeviceLimits
from vkaccel.lowering.plan import Arena, Dispatch, Place, Storage, round_up


def pack_arena(
    dispatches: Sequence[Dispatch], loops: Sequence[range], placed_elsewhere: Container[Storage], limits: DeviceLimits
) -> Arena:
    """`loops` are the spans of dispatches that repeat."""
    lives: dict[Storage, list[int]] = {}
    for time, dispatch in enumerate(dispatches):
        for window in dispatch.windows.values():
            if window.storage not in placed_elsewhere:
                lives.setdefault(window.storage, [time, time])[1] = time

    # No one order packs every graph well.
    by_size = sorted(lives, key=lambda storage: -storage.nbytes)
    live_bytes = np.zeros(len(dispatches), np.int64)
    for storage, (born, dies) in lives.items():
        live_bytes[born : dies + 1] += storage.nbytes
    by_crowding = sorted(by_size, key=lambda storage: -live_bytes[lives[storage][0] : lives[storage][1] + 1].max())
    arenas = (_packed(order, lives, loops, limits) for order in (by_size, by_crowding, list(lives)))
    return min(arenas, key=lambda arena: sum(arena.pool_sizes))


def _packed(
    storages: Sequence[Storage], lives: Mapping[Storage, list[int]], loops: Sequence[range], limits: DeviceLimits
) -> Arena:
    """Each tensor in turn takes the lowest gap that is free for all of its life."""
    born, dies = np.array([lives[storage] for storage in storages]).reshape(-1, 2).T
    for loop in loops:  # what a loop takes from before it must last through every turn
        dies[(born < loop.start) & (dies >= loop.start) & (dies < loop.stop)] = loop.stop - 1
    # Pools lie end to end in one address space, and no tensor crosses from one to the next.
    pool_span = round_up(limits.max_allocation, limits.offset_alignment)
    starts, ends = np.zeros((2, len(storages)), np.int64)
    places, pool_sizes = {}, dict[int, int]()
    for index, storage in enumerate(storages):
        neighbours = np.flatnonzero((born[:index] <= dies[index]) & (dies[:index] >= born[index]))
        neighbours = neighbours[np.argsort(starts[neighbours])]
        gap_starts = np.concatenate([[0], np.maximum.accumulate(ends[neighbours])])
        crosses = gap_starts % pool_span + storage.nbytes > limits.max_allocation
        gap_starts += crosses * (pool_span - gap_starts % pool_span)
        fits = np.append(gap_starts[:-1] + storage.nbytes <= starts[neighbours], True)
        starts[index] = gap_starts[fits.argmax()]
        ends[index] = starts[index] + round_up(storage.nbytes, limits.offset_alignment)
        pool, offset = places[storage] = Place(*divmod(int(starts[index]), pool_span))
        pool_sizes[pool] = max(pool_sizes.get(pool, 0), offset + storage.nbytes)
    return Arena(tuple(pool_sizes[pool] for pool in range(len(pool_sizes))), places)
