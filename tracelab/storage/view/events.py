"""What the inspector says about an event."""

from __future__ import annotations

from tracelab.facts.describe import listing, variable_of
from tracelab.records import EventRecord, Run
from tracelab.storage.schema.view import EventView, UpdatedView
from tracelab.storage.view.numbers import rounded

_MOST_UPDATED = 24


def event_view(run: Run, event: EventRecord, stack: int | None, values: list[int]) -> EventView:
    view = EventView(event.kind, event.name, event.summary, event.call, stack, values)
    if keys := event.keys:
        view.facts["loaded"] = str(keys.loaded)
        view.facts["missing"] = listing(keys.missing, 8) or "none"
        view.facts["unexpected"] = listing(keys.unexpected, 8) or "none"
    if update := event.update:
        view.facts["optimizer"] = update.optimizer or "none: the code changes the weights itself"
        if update.learning_rates:
            view.facts["learning rate"] = ", ".join(f"{rate:g}" for rate in update.learning_rates)
        if update.skipped:
            view.facts["skipped"] = "The GradScaler found inf or NaN among the gradients."
        moved = sum(each.moved for each in update.parameters)
        view.facts["moved"] = f"{moved:,} of {len(update.parameters):,} tensors"
        # Those that did not move come first, since they are the ones to look into.
        for each in sorted(update.parameters, key=lambda each: each.moved)[:_MOST_UPDATED]:
            name = variable_of(run, each.value) if each.value else "a tensor that no op used"
            change = rounded(each.relative_change)
            view.updated.append(UpdatedView(name or "tensor", each.gradient, each.moved, change))
        view.more_updated = len(update.parameters) - len(view.updated)
    return view
