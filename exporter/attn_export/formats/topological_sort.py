"""Put a converted graph's operations in a good order."""

from collections.abc import Callable, Hashable, Iterable, Sequence


def depth_first[Node](
    nodes: Sequence[Node],
    results: Sequence[Hashable],
    reads: Callable[[Node], Sequence[Hashable]],
    writes: Callable[[Node], Iterable[Hashable]],
) -> list[Node]:
    """The nodes that `results` need, each just before its first use.

    The converters' own orders keep every piece of a long attention alive at once, or differ from run to run.
    """
    producers = {tensor: node for node in nodes for tensor in writes(node)}
    ordered = []
    waiting: list[tuple[Hashable, Node | None]] = [(tensor, None) for tensor in reversed(results)]
    while waiting:
        tensor, ready = waiting.pop()
        if ready is not None:
            ordered.append(ready)
        elif tensor in producers:
            node = producers[tensor]
            for written in writes(node):
                producers.pop(written, None)
            waiting += [(tensor, node), *((read, None) for read in reversed(reads(node)))]
    return ordered
