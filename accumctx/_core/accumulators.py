"""The models that one loader trains."""

from __future__ import annotations

from .._distributed.peers import Peers
from .._errors import warn
from .accumulator import Accumulator
from .model import Model, Part
from .window import CLOSED, SPOILED, Options


class Accumulators(dict[object, Accumulator]):
    """Each model's accumulator, by the ids of the model's parts."""

    def __init__(self) -> None:
        self.models_seen = 0

    def for_model(
        self, parts: list[Part], options: Options, peers: Peers, global_step: int
    ) -> Accumulator:
        """It is made if this is the model's first block, and idle models are then let go."""
        key = id(parts[0]) if len(parts) == 1 else frozenset(map(id, parts))
        if key not in self:
            model = Model(parts, peers)
            for old_key, old in list(self.items()):
                if old.is_given_up():  # as in a search that prunes its trials with `break`
                    old.window.drop()
                if old.is_idle(global_step):
                    del self[old_key]
                old.model.disown(model.held)
            self[key] = Accumulator(model, self.models_seen, options)
            self.models_seen += 1
        return self[key]

    def gathering(self) -> list[Accumulator]:
        """Those with an open window."""
        return [each for each in self.values() if each.is_gathering()]

    def gathering_on_ranks(self) -> list[Accumulator]:
        return [each for each in self.gathering() if each.model.replicas.ranks is not None]

    def resting(self) -> list[Accumulator]:
        """Those whose window has closed, and which no stray backward has reached since."""
        closed = [each for each in self.values() if each.window.phase in CLOSED]
        return [each for each in closed if not each.ownership.unclaimed()]

    def drop_open_windows(self) -> None:
        for each in self.gathering():
            each.window.drop()

    def drop_counted_windows(self) -> None:
        """After a `break`, on a loader with `totals=`."""
        loses_something = not all(each.is_wiped() for each in self.gathering())
        self.drop_open_windows()
        if loses_something:
            warn(
                "The last pass was left in mid-window. With totals= its losses were divided by "
                "that whole window's totals, so what it had gathered is discarded. To avoid this, "
                "`break` only when micro.sync_gradients is true."
            )

    def keep_open_windows(self, seen: str, remedy: str, *, on_another_rank: bool = False) -> bool:
        """Let the windows that missed their end join the next. Returns whether there are any."""
        for each in self.gathering():
            if each.window.phase is SPOILED or each.is_wiped():
                each.window.drop()
        kept = self.gathering()
        still_trained = [each for each in kept if each.note_missed_end()]
        # A model that the loop has given up on, while it trains others, is mentioned once.
        given_up = len(kept) < len(self) and not still_trained
        if on_another_rank or (kept and not given_up):
            warn(
                f"{seen} so no update was made. What it had gathered joins the next full window, "
                f"rightly weighted, and that update covers more samples than the others. {remedy}"
            )
        return on_another_rank or bool(kept)
