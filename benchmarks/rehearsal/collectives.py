"""Compares the collectives that ranks made. On a cluster, any difference is a hang or a corrupted tensor."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, zip_longest
from typing import NamedTuple


class Call(NamedTuple):
    phase: str
    op: str
    group: str
    """The process group's name, which is the same on all its ranks."""
    members: tuple[int, ...]
    """All the ranks that take part. For a send or a receive, the sender and then the receiver."""
    payload: str
    """What the ranks must agree on: types, sizes, the root and the reduction."""

    def __str__(self) -> str:
        return f"{self.op}({self.payload}) on {self.group} during {self.phase}"


def differences(calls: Mapping[int, Sequence[Call]]) -> list[str]:
    """The first disagreement of each kind between each two ranks."""
    found: list[str] = []
    for first, second in combinations(sorted(calls), 2):
        pair = {first: calls[first], second: calls[second]}
        found += _in_collectives(pair)
        found += _in_messages(pair, first, second)
        found += _in_messages(pair, second, first)
    return found


def _in_collectives(pair: Mapping[int, Sequence[Call]]) -> Iterator[str]:
    """The groups that two ranks share count as one sequence, since an order that differs across groups hangs too."""
    shared = [
        [call for call in calls if call.op not in ("send", "recv") and pair.keys() <= set(call.members)]
        for calls in pair.values()
    ]
    first, second = pair
    for one, other in zip_longest(*shared):
        if one != other:
            yield f"rank {first} calls {one or 'nothing more'}, where rank {second} calls {other or 'nothing more'}"
            return


def _in_messages(pair: Mapping[int, Sequence[Call]], sender: int, receiver: int) -> Iterator[str]:
    sent = [call for call in pair[sender] if call.op == "send" and call.members == (sender, receiver)]
    received = [call for call in pair[receiver] if call.op == "recv" and call.members == (sender, receiver)]
    for send, receive in zip_longest(sent, received):
        if not (send and receive and send._replace(op="recv") == receive):
            yield f"rank {sender} calls {send or 'no send'}, where rank {receiver} calls {receive or 'no recv'}"
            return
