"""Window rules, on plain lists."""

from types import SimpleNamespace

import pytest

from accumctx._core.rules import CountRule, PlanRule, Slot


class Listed:
    """A list as a rule sees it. It logs where it was read ahead, and where windows were marked."""

    is_filler = False

    def __init__(self, items, *, stream=False):
        self.items, self.length = list(items), None if stream else len(items)
        self.looked_past, self.marked = [], []

    def take(self, place):
        if place < len(self.items):
            self.note = self.items[place]
        return place < len(self.items)

    def may_be_longer_elsewhere(self, place):
        return False

    def stream_ends(self, place, *, read_ahead):
        if not read_ahead:
            return None
        self.looked_past.append(self.note)
        return place + 1 == len(self.items)

    def mark_window_end(self):
        self.marked.append(self.note)


def cut(rule, batches, place=0, micro_step=0):
    """Each batch, with a bar after those that close a window, and the slots."""
    slot, text, slots = Slot.before(place, micro_step), "", []
    while (slot := rule.next_slot(batches, slot, text.count("|"))) is not None:
        text += f"{batches.note}" + "|" * slot.closing
        slots.append(slot)
    return text, slots


@pytest.mark.parametrize(
    ("steps", "tail", "wanted"),
    [
        (3, "step", "abc|def|g|"),
        (3, "carry", "abc|def|g"),
        (3, "drop", "abc|def|"),
        (9, "drop", ""),
        (None, "step", "a|b|c|d|e|f|g|"),
        pytest.param(lambda step: step + 1, "step", "a|bc|def|g|", id="ramp-step"),
        pytest.param(lambda step: step + 1, "drop", "a|bc|def|", id="ramp-drop"),
    ],
)
def test_windows_of_a_list(steps, tail, wanted):
    rule, batches = CountRule(steps, tail), Listed("abcdefg")
    assert cut(rule, batches)[0] == wanted
    assert batches.marked == [window[-1] for window in wanted.split("|")[:-1]]
    assert rule.total_steps(7, 1) == wanted.count("|")


@pytest.mark.parametrize(
    ("tail", "wanted", "looked_past"), [("step", "abc|de|", "abde"), ("carry", "abc|de", "")]
)
def test_a_stream_is_read_ahead_only_in_mid_window(tail, wanted, looked_past):
    batches = Listed("abcde", stream=True)
    assert cut(CountRule(3, tail), batches)[0] == wanted
    assert batches.looked_past == list(looked_past)


def test_a_pass_that_starts_in_mid_window():
    text, slots = cut(CountRule(4, "step"), Listed("abcdefg"), place=2, micro_step=1)
    assert text == "cde|fg|"
    assert [slot.micro_step for slot in slots] == [1, 2, 3, 0, 1]
    assert [slot.batches_to_come for slot in slots] == [2, 1, 0, 1, 0]
    assert [slot.last for slot in slots] == [False] * 4 + [True]


def test_a_slot_is_revised_when_another_rank_turns_out_longer():
    rule, batches = CountRule(3, "step"), Listed("a")
    (slot,) = cut(rule, batches)[1]
    batches.length = 5
    revised = rule.revised(batches, slot)
    assert (slot.closing, slot.last, revised.closing, revised.last) == (True, True, False, False)


def test_a_plan_is_followed():
    plan = [(False, 0, 2, False), (False, 1, 2, False), (True, 0, 1, True)]
    fields = "in_last_window", "micro_step", "steps", "filler"
    notes = [SimpleNamespace(**dict(zip(fields, row, strict=True))) for row in plan]
    slots = cut(PlanRule(), Listed(notes, stream=True))[1]
    assert [(slot.closing, slot.last, slot.filler) for slot in slots] == [
        (False, False, False),
        (True, False, False),
        (True, True, True),
    ]
