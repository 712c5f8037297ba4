"""The minimum cut of a directed graph, by Dinic's algorithm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

Room = dict[Hashable, dict[Hashable, float]]  # how much more can flow along each edge


def sink_side(
    edges: Iterable[tuple[Hashable, Hashable, float]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """The fewest nodes that lie beyond a minimum cut. Every path must have a finite edge."""
    room: Room = defaultdict(lambda: defaultdict(float))
    for tail, head, capacity in edges:
        room[tail][head] += capacity
        room[head][tail] += 0
    while source in (distance := _distances_to(sink, room)):
        ahead = {
            node: [x for x in room[node] if distance.get(x) == steps - 1]
            for node, steps in distance.items()
        }
        while _augment(room, ahead, source, sink):
            pass
    return set(distance)


def _distances_to(sink: Hashable, room: Room) -> dict[Hashable, int]:
    distance, queue = {sink: 0}, [sink]
    for node in queue:
        for tail in room[node]:
            if tail not in distance and room[tail][node] > 0:
                distance[tail] = distance[node] + 1
                queue.append(tail)
    return distance


def _augment(
    room: Room, ahead: dict[Hashable, list[Hashable]], source: Hashable, sink: Hashable
) -> bool:
    """Fill one shortest path, and forget the edges that turn out to lead nowhere."""
    path = [source]
    while path and path[-1] != sink:
        node, onward = path[-1], ahead[path[-1]]
        if not onward:
            path.pop()
        elif room[node][onward[-1]] > 0 and (onward[-1] == sink or ahead[onward[-1]]):
            path.append(onward[-1])
        else:
            onward.pop()
    steps = list(pairwise(path))
    flow = min((room[tail][head] for tail, head in steps), default=0)
    for tail, head in steps:
        room[tail][head] -= flow
        room[head][tail] += flow
    return bool(path)
