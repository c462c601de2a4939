"""Which rank and server gets which GPU, and which server gets which request. All of it is pure."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.runtime.layout import planned_server_nodes, trainer_ranks
from megatron_rl.tools.plan.placement import placement_problems
from megatron_rl.workers.host import HostInfo
from megatron_rl.workers.ray_group import DeviceLocation, assign_roles, plan_bundles
from megatron_rl.workers.ray_nodes import server_ranks_per_node
from megatron_rl.workers.servers import place_servers
from moe.errors import InputError
from rollout.sglang.dispatch import Dispatcher, Load
from tests.support.harness import configure

TWO_FULL_NODES = [HostInfo(node, 1, gpu) for node in "ab" for gpu in "4567"]
HALF_SPARE = [HostInfo(node, 1, gpu, ("2", "3") * (gpu == "0")) for node in "ab" for gpu in "01"]


def placed(host_infos, ranks, **settings):
    return place_servers(RolloutConfig(engine="sglang", **settings), host_infos, ranks)


def test_colocated_servers_take_their_neighbours_gpus_and_spread_over_nodes():
    expected = [((0, ("4", "5"), (0, 1)),), ((4, ("4", "5"), (4, 5)),), ((2, ("6", "7"), (2, 3)),)]
    assert placed(TWO_FULL_NODES, 8, engines=3, tp=2) == expected


def test_disaggregated_servers_take_the_spare_gpus():
    assert placed(HALF_SPARE, 4, engines=2, tp=2, placement="disaggregated") == [
        ((0, ("2", "3"), ()),),
        ((2, ("2", "3"), ()),),
    ]


def test_a_server_that_fits_no_node_takes_as_few_as_it_can():
    assert placed(TWO_FULL_NODES, 8, tp=8) == [((0, tuple("4567"), (0, 1, 2, 3)), (4, tuple("4567"), (4, 5, 6, 7)))]
    assert placed(TWO_FULL_NODES, 8, tp=6) == [((0, tuple("456"), (0, 1, 2)), (4, tuple("456"), (4, 5, 6)))]
    assert placed(HALF_SPARE, 4, tp=4, placement="disaggregated") == [((0, ("2", "3"), ()), (2, ("2", "3"), ()))]


@given(st.integers(1, 6), st.integers(1, 8), st.integers(1, 16), st.integers(1, 4), st.booleans())
def test_the_servers_that_a_plan_takes_are_placed_on_gpus_of_their_own(nodes, gpus, tp, engines, is_colocated):
    rollout = {"engine": "sglang", "tp": tp, "engines": engines}
    rollout["placement"] = "colocated" if is_colocated else "disaggregated"
    config = configure("m", {"rollout": rollout, "cluster": {"nodes": nodes, "gpus_per_node": gpus}})
    try:
        ranks = trainer_ranks(config)
    except InputError:
        return
    names = tuple(map(str, range(gpus)))
    own = ranks // nodes
    hosts = [HostInfo(str(node), 1, gpu, names[own:] * (gpu == "0")) for node in range(nodes) for gpu in names[:own]]
    if list(placement_problems(config, ranks)):
        with pytest.raises(InputError, match="That fits"):
            place_servers(config.rollout, hosts, ranks)
        return
    servers = place_servers(config.rollout, hosts, ranks)
    taken = {(hosts[part.host].address, gpu) for parts in servers for part in parts for gpu in part.gpus}
    assert len(taken) == engines * tp
    for parts in servers:
        assert len({hosts[part.host].address for part in parts}) == len(parts) == planned_server_nodes(config, True)


@pytest.mark.parametrize(
    ("engines", "tp", "ranks_by_server"),
    [(1, 2, [[(0,), (2,)]]), (1, 4, [[(0, 0), (2, 2)]]), (1, 3, [[(0, 0, 0)]]), (2, 2, [[(0, 0)], [(2, 2)]])],
)
def test_cpu_servers_divide_the_nodes(engines, tp, ranks_by_server):
    servers = placed([HostInfo(node, 1) for node in "aabb"], 4, engines=engines, tp=tp)
    assert [[part.colocated_ranks for part in parts] for parts in servers] == ranks_by_server


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engines": 1, "tp": 16}, "need 16 GPUs each, .* That fits 0 times, since the trainer has 8"),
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


def test_ray_gives_an_engine_that_spans_nodes_a_bundle_on_each(monkeypatch):
    nodes = [{"Alive": True, "Resources": {"CPU": 64.0, "GPU": gpus}} for gpus in (0.0, 8.0, 8.0)]
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    job = {"launcher": {"name": "ray", "workers": 17}, "rollout": {"engine": "sglang", "tp": 16}}
    config = configure("m", job)
    assert server_ranks_per_node(config.rollout) == 8
    assert plan_bundles(config, 8) == [(8, True), (8, True), (1, True)]
    assert plan_bundles(configure("m", job | {"rollout.placement": "disaggregated"}), 8)[17:] == [(8, False)] * 2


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


def started(dispatcher, prompts=""):
    dispatcher.add(zip(prompts, prompts, strict=True))
    return Counter(replica for replica, _ in dispatcher.assign())


def test_a_lost_replica_gives_up_its_waiting_requests_and_gets_no_more():
    dispatcher = Dispatcher(2, 4)
    assert started(dispatcher, "ab" * 6) == {0: 4, 1: 4}
    assert dispatcher.remove(0) == ["a", "a"]
    for replica in (0, 1) * 4:
        dispatcher.finish(replica)
    assert started(dispatcher, "c") == {1: 3}


def test_wide_groups_spread_evenly():
    assert started(Dispatcher(2, 256), "abc" * 64) == {0: 96, 1: 96}


def test_new_requests_go_where_the_cache_has_room():
    dispatcher = Dispatcher(2, 64)
    started(dispatcher, "ab" * 8)
    dispatcher.report(0, Load(running=8, queued=0, cache_use=0.8))  # One more such request fits in 90%.
    dispatcher.report(1, Load(running=8, queued=0, cache_use=0.3))  # 16 more do.
    assert started(dispatcher, "c" * 4) == {1: 4}
    assert started(dispatcher, "defg" * 8) == {0: 1, 1: 12}
    for _ in range(9):
        dispatcher.finish(0)
    assert started(dispatcher) == {0: 19}


def test_a_lasting_queue_stops_new_requests_and_moves_once_another_replica_has_room():
    dispatcher = Dispatcher(2, 8)
    started(dispatcher, "ab" * 8)
    dispatcher.report(0, Load(running=5, queued=3, cache_use=0.1))
    dispatcher.finish(1)
    assert dispatcher.take_surplus(0) == 0  # They may only wait for their prefill.
    dispatcher.report(0, Load(running=5, queued=3, cache_use=0.1))
    dispatcher.finish(0)
    assert started(dispatcher, "cc") == {1: 1}
    assert dispatcher.take_surplus(0) == 0
    for _ in range(3):
        dispatcher.finish(1)
    assert started(dispatcher) == {1: 1}
    assert [dispatcher.take_surplus(0), dispatcher.take_surplus(0)] == [2, 0]
