"""Packs intermediate tensors so that those whose lives do not overlap share memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Dispatch, Storage
from vkaccel.plan.sizes import round_up

# An arena within this factor of the bytes that are live at once is not worth packing again.
_CLOSE_ENOUGH = 1.01


class Place(NamedTuple):
    pool: int
    offset: int


class Arena(NamedTuple):
    """Intermediate tensors, packed by lifetime into as few allocations as the device's limit allows."""

    pool_sizes: tuple[int, ...]
    places: Mapping[Storage, Place]
    sizes: Mapping[Storage, int]  # the bytes that each has room for


def pack_arena(
    dispatches: Sequence[Dispatch], loops: Sequence[range], sizes: Mapping[Storage, int], limits: DeviceLimits
) -> Arena:
    """`loops` are the spans of dispatches that repeat. `sizes` has the bytes of each tensor to place."""
    lives: dict[Storage, list[int]] = {}
    for time, dispatch in enumerate(dispatches):
        for window in dispatch.windows.values():
            if window.storage in sizes:
                lives.setdefault(window.storage, [time, time])[1] = time

    # No one order packs every graph well.
    by_size = sorted(lives, key=lambda storage: -sizes[storage])
    live_bytes = np.zeros(len(dispatches), np.int64)
    for storage, (born, dies) in lives.items():
        live_bytes[born : dies + 1] += sizes[storage]
    by_crowding = sorted(by_size, key=lambda storage: -live_bytes[lives[storage][0] : lives[storage][1] + 1].max())
    arenas = []
    for order in (by_size, by_crowding, list(lives)):
        arenas.append(_packed({storage: sizes[storage] for storage in order}, lives, loops, limits))
        if sum(arenas[-1].pool_sizes) <= _CLOSE_ENOUGH * live_bytes.max(initial=0):
            break
    return min(arenas, key=lambda arena: sum(arena.pool_sizes))


def _packed(
    storages: Mapping[Storage, int], lives: Mapping[Storage, list[int]], loops: Sequence[range], limits: DeviceLimits
) -> Arena:
    """Each tensor in turn takes the lowest gap that is free for all of its life."""
    born, dies = np.array([lives[storage] for storage in storages]).reshape(-1, 2).T
    for loop in loops:  # what a loop takes from before it must last through every turn
        dies[(born < loop.start) & (dies >= loop.start) & (dies < loop.stop)] = loop.stop - 1
    # Pools lie end to end in one address space, and no tensor crosses from one to the next.
    pool_span = round_up(limits.max_allocation, limits.offset_alignment)
    starts, ends = np.zeros((2, len(storages)), np.int64)
    places, pool_sizes = {}, dict[int, int]()
    for index, (storage, nbytes) in enumerate(storages.items()):
        neighbours = np.flatnonzero((born[:index] <= dies[index]) & (dies[:index] >= born[index]))
        neighbours = neighbours[np.argsort(starts[neighbours])]
        gap_starts = np.concatenate([[0], np.maximum.accumulate(ends[neighbours])])
        crosses = gap_starts % pool_span + nbytes > limits.max_allocation
        gap_starts += crosses * (pool_span - gap_starts % pool_span)
        fits = np.append(gap_starts[:-1] + nbytes <= starts[neighbours], True)
        starts[index] = gap_starts[fits.argmax()]
        ends[index] = starts[index] + round_up(nbytes, limits.offset_alignment)
        pool, offset = places[storage] = Place(*divmod(int(starts[index]), pool_span))
        pool_sizes[pool] = max(pool_sizes.get(pool, 0), offset + nbytes)
    return Arena(tuple(pool_sizes[pool] for pool in range(len(pool_sizes))), places, storages)
