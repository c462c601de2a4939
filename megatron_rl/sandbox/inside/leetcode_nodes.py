"""LeetCode's linked lists and binary trees, and the functions that its data sets build and compare them with.

A tree is written level by level, with None for each missing child of a node that is there.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ListNode:
    def __init__(self, val: Any = 0, next: ListNode | None = None) -> None:
        self.val = val
        self.next = next


class TreeNode:
    def __init__(self, val: Any = 0, left: TreeNode | None = None, right: TreeNode | None = None) -> None:
        self.val = val
        self.left = left
        self.right = right


def list_node(values: list[Any] | None) -> ListNode | None:
    head = None
    for value in reversed(list(values or [])):
        head = ListNode(value, head)
    return head


def tree_node(values: list[Any] | None) -> TreeNode | None:
    nodes = [None if value is None else TreeNode(value) for value in values or []]
    children = iter(nodes[1:])
    for parent in (node for node in nodes if node is not None):
        parent.left = next(children, None)
        parent.right = next(children, None)
    return nodes[0] if nodes else None


def list_values(node: Any) -> list[Any]:
    visited: dict[int, Any] = {}
    while node is not None:
        if id(node) in visited:
            raise ValueError("the linked list has a cycle")
        visited[id(node)] = node
        node = node.next
    return [each.val for each in visited.values()]


def tree_values(root: Any) -> list[Any]:
    nodes = [root]
    for node in nodes:
        if node is not None:
            nodes += [node.left, node.right]
    while nodes and nodes[-1] is None:
        nodes.pop()
    return [None if node is None else node.val for node in nodes]


def is_same_list(first: Any, second: Any) -> bool:
    return _plain(list_values(first)) == _plain(list_values(second))


def is_same_tree(first: Any, second: Any) -> bool:
    return _plain(tree_values(first)) == _plain(tree_values(second))


def _plain(value: Any) -> Any:
    """A value as plain data. Another object might claim to equal everything, so it becomes one that equals nothing."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value) in (list, tuple):
        return [_plain(each) for each in value]
    return value if type(value) in (type(None), bool, int, float, str) else object()
