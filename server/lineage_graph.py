"""The geometry of the lineage graph. Each branch is a lane, and a checkpoint lies as far right as it has ancestors."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from tracelake.lakehouse.query import Row

_ALL_DRAWN_UP_TO, _LABEL_GAP = 64, 0.055


@dataclass
class Node:
    policy: Row
    depth: int
    x: float = 0
    is_landmark: bool = False
    is_labelled: bool = False


@dataclass
class Lane:
    origin: "tuple[Lane, Node] | None"
    nodes: list[Node] = field(default_factory=list)
    row: int = 0
    drawn: list[Node] = field(default_factory=list)

    @property
    def stages(self) -> list[str]:
        return [*dict.fromkeys(each.policy["stage"] for each in self.nodes)]

    def segments(self) -> Iterator[tuple[float, float, str]]:
        """From, to, and the stage of the updates between, or `tainted`."""
        start = self.origin[1].x if self.origin else self.nodes[0].x
        for kind, members in groupby(self.nodes, _kind):
            yield start, (start := [*members][-1].x), kind


def families(policies: list[Row], marked: Collection[str] = ()) -> list[list[Lane]]:
    """Each has the lanes that share a first checkpoint. `marked` are always drawn and labelled."""
    known = {each["policy_version"] for each in policies}
    children = defaultdict(list)
    for each in policies:
        children[each["parent"] if each["parent"] in known else None].append(each)
    return [_placed([*_lanes(root, children)], marked) for root in children[None]]


def _lanes(root: Row, children: dict[str | None, list[Row]]) -> Iterator[Lane]:
    """A later branch comes first, so that no link crosses a lane."""
    waiting: list[tuple[Lane, Row]] = [(Lane(None), root)]
    seen = set[str]()
    while waiting:
        lane, first = waiting.pop()
        policy: Row | None = first
        depth = lane.origin[1].depth + 1 if lane.origin else 0
        while policy and policy["policy_version"] not in seen:
            seen.add(policy["policy_version"])
            lane.nodes.append(node := Node(policy, depth + len(lane.nodes)))
            later = children[policy["policy_version"]]
            policy = next((each for each in later if _branch(each) == _branch(first)), None)
            waiting += ((Lane((lane, node)), each) for each in reversed(later) if each is not policy)
        if lane.nodes:
            yield lane


def _placed(lanes: list[Lane], marked: Collection[str]) -> list[Lane]:
    deepest = max(lane.nodes[-1].depth for lane in lanes)
    forks = {lane.origin[1].depth: lane.origin[1] for lane in lanes if lane.origin}
    for row, lane in enumerate(lanes):
        lane.row, nodes = row, lane.nodes
        spoiled = next((each for each in nodes if each.policy["withdrawn"]), None)
        for node, after in zip(nodes, [*nodes[1:], None], strict=True):
            node.x = node.depth / (deepest or 1)
            is_edge = after is None or _kind(after) != _kind(node) or node is nodes[0] or node is spoiled
            node.is_landmark = is_edge or forks.get(node.depth) is node or node.policy["is_tested"]
            node.is_landmark |= node.policy["policy_version"] in marked
        labelled: list[Node] = []
        landmarks = [each for each in reversed(nodes) if each.is_landmark]
        for node in sorted(landmarks, key=lambda each: each.policy["policy_version"] not in marked):
            if all(abs(node.x - other.x) >= _LABEL_GAP for other in labelled):
                node.is_labelled = True
                labelled.append(node)
        lane.drawn = nodes if deepest <= _ALL_DRAWN_UP_TO else landmarks[::-1]
    return lanes


def _branch(policy: Row) -> tuple[str, bool]:
    return policy["run_id"], policy["stage"] == "sft_continued"


def _kind(node: Node) -> str:
    return "tainted" if node.policy["ways"] else str(node.policy["stage"])
