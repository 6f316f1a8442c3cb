"""Which xdist worker gets which test, in any order of events."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pytest_rig.plugin.scheduling import RigScheduling


class Node:
    """As xdist's worker behaves: it runs a test once it has the next one, or was told to shut down."""

    def __init__(self):
        self.gateway, self.queue, self.shutting_down = SimpleNamespace(id="gw"), [], False

    def send_runtest_some(self, indices):
        assert not self.shutting_down
        self.queue += indices

    def shutdown(self):
        self.shutting_down = True


@given(st.lists(st.sampled_from("aabbc-"), max_size=12), st.integers(1, 4), st.sets(st.integers(0, 11)), st.randoms())
def test_in_any_order_of_events_a_rig_has_one_owner_and_ends_at_its_first_crash(rigs, workers, crashing, random):
    rigs.sort()
    tests = [f"file::{index}" for index in range(len(rigs))]
    scheduling = RigScheduling(workers, lambda test: rigs[tests.index(test)].strip("-") or None)
    began = []

    def join():
        scheduling.add_node(node := Node())
        scheduling.add_node_collection(node, tests)
        if scheduling.collection_is_completed:
            scheduling.schedule()

    for _ in range(workers):
        join()
    while scheduling.nodes:
        if scheduling.tests_finished:
            for node in scheduling.nodes:
                node.shutdown()
        node = random.choice([node for node in scheduling.nodes if len(node.queue) > 1 or node.shutting_down])
        if not node.queue:
            assert scheduling.remove_node(node) is None
            continue
        began.append((index := node.queue.pop(0), node))
        if index in crashing:
            assert scheduling.remove_node(node) == tests[index]
            join()
        else:
            scheduling.mark_test_complete(node, index)

    for rig in set(rigs):
        own = [index for index in range(len(rigs)) if rigs[index] == rig]
        last = min(crashing & set(own), default=own[-1]) if rig != "-" else own[-1]
        assert [index for index, _ in began if index in own] == [index for index in own if index <= last]
        assert rig == "-" or len({node for index, node in began if index in own}) == 1
