"""Tables and counts under a capture, and tables of weights that keep moving."""

import pytest
import torch

from moe_plugin.backends.gpu import slots
from moe_plugin.backends.gpu.limits import device_counts
from tests.support.graphs import Graph, emulated_graphs

ELSEWHERE = torch.device("cpu", 0)  # unequal to the device of the counts, as a GPU is


@pytest.mark.parametrize("values", [[7], [4, 4, 4], [3, 0, 9, 2]], ids=str)
def test_host_counts_are_written_by_the_graph_itself(values):
    counts = torch.tensor(values)
    with emulated_graphs(), (graph := Graph()).capture():
        on_device = device_counts(counts, 99, ELSEWHERE)
    counts.fill_(-1)
    on_device.fill_(-1)
    graph.replay()
    assert on_device.tolist() == values


def test_old_tables_are_dropped_unless_a_graph_holds_them(monkeypatch):
    monkeypatch.setattr(slots, "_known", {})
    monkeypatch.setattr(slots, "_MOST_KNOWN", 3)
    rows = torch.empty(9, 8)

    def table(gap):
        return slots.locate((rows[0], rows[gap]), matrices=True).distances

    known = table(1)
    with emulated_graphs(), Graph().capture():
        assert table(1) is known
        made_in_replays = table(2)
    assert table(2) is not made_in_replays
    assert [table(gap).tolist() for gap in range(1, 9)] == [[0, 32 * gap] for gap in range(1, 9)]
    assert len(slots._known) == 3
    assert any(tables[0] is known for tables in slots._held_by_graphs.values())
