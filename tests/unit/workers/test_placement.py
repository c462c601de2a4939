"""Which rank and server gets which GPU, and which server gets which request. All of it is pure."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.workers.host import HostInfo
from megatron_rl.workers.ray_group import DeviceLocation, assign_roles, plan_bundles
from megatron_rl.workers.servers import place_servers
from moe.errors import InputError
from rollout.sglang.dispatch import Dispatcher
from tests.support.harness import configure

TWO_FULL_NODES = [HostInfo(node, 1, gpu) for node in "ab" for gpu in "4567"]
HALF_SPARE = [HostInfo(node, 1, gpu, ("2", "3") * (gpu == "0")) for node in "ab" for gpu in "01"]


def placed(host_infos, ranks, **settings):
    return place_servers(RolloutConfig(engine="sglang", **settings), host_infos, ranks)


def test_colocated_servers_take_their_neighbours_gpus_and_spread_over_nodes():
    expected = [(0, ("4", "5"), (0, 1)), (4, ("4", "5"), (4, 5)), (2, ("6", "7"), (2, 3))]
    assert placed(TWO_FULL_NODES, 8, engines=3, tp=2) == expected


def test_disaggregated_servers_take_the_spare_gpus():
    assert placed(HALF_SPARE, 4, engines=2, tp=2, placement="disaggregated") == [
        (0, ("2", "3"), ()),
        (2, ("2", "3"), ()),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engines": 1, "tp": 8}, "need 8 GPUs each, on one node. That fits 0 times, since the trainer has 8"),
        ({"placement": "disaggregated"}, "the trainer leaves 0 spare"),
    ],
)
def test_servers_that_do_not_fit_are_refused_with_the_numbers(settings, message):
    with pytest.raises(InputError, match=message):
        placed(TWO_FULL_NODES, 8, **settings)


def test_ray_keeps_each_engines_gpus_on_one_node():
    ray = {"launcher": {"name": "ray", "workers": 5}, "rollout": {"engine": "sglang", "engines": 2, "tp": 2}}
    assert plan_bundles(configure("m", ray)) == [(2, True), (2, True), (1, True)]
    apart = configure("m", ray | {"rollout.placement": "disaggregated"})
    assert plan_bundles(apart) == [(1, True)] * 5 + [(2, False)] * 2


def test_ray_ranks_are_ordered_by_node_and_gpu():
    landed = [DeviceLocation(node, (gpu,)) for node, gpu in [("b", "3"), ("a", "10"), ("b", "1"), ("a", "2")]]
    roles = assign_roles([*sorted(landed, key=DeviceLocation.order), DeviceLocation("a", ("0", "1"))], 4, "meeting")
    placements = [
        (node, gpus, place and (place.rank, place.local_rank, place.local_ranks)) for node, gpus, place in roles
    ]
    assert placements == [
        ("a", ("2", "10"), (0, 0, 2)),
        ("a", ("2", "10"), (1, 1, 2)),
        ("b", ("1", "3"), (2, 0, 2)),
        ("b", ("1", "3"), (3, 1, 2)),
        ("a", ("0", "1"), None),
    ]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(1, 5), st.integers(1, 9), st.randoms())
def test_each_request_runs_once_within_the_limit_and_no_server_idles(prompts, servers, limit, random):
    dispatcher, running, started = Dispatcher(servers, limit), [], []
    dispatcher.add(zip(prompts[:7], range(7), strict=False))
    dispatcher.add(zip(prompts[7:], range(7, 60), strict=False))
    while True:
        running += (new := list(dispatcher.assign()))
        started += [index for _, index in new]
        loads = Counter(server for server, _ in running)
        assert max(loads.values(), default=0) <= limit
        assert len(started) == len(prompts) or len(running) == servers * limit
        if not running:
            break
        dispatcher.finish(running.pop(random.randrange(len(running)))[0])
    assert sorted(started) == list(range(len(prompts)))


def test_a_group_stays_on_one_server_unless_that_leaves_one_idle():
    def assigned(*arrivals):
        dispatcher = Dispatcher(2, 64)
        for prompts in arrivals:
            dispatcher.add(zip(prompts, prompts, strict=True))
        return Counter(dispatcher.assign())

    assert list(assigned("abcd" * 8).values()) == [8] * 4
    assert list(assigned("abcd" * 8, "e" * 8).values()) == [8] * 5
    assert assigned("a" * 8) == {(0, "a"): 4, (1, "a"): 4}
