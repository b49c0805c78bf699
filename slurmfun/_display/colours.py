"""The colour of each state, in a notebook and in a plot."""

from slurmfun._core.summary import State

COLOURS = {
    State.finished: "#2e9e5b",
    State.failed: "#d64545",
    State.cancelled: "#e0a030",
    State.unknown: "#9b6bc4",
    State.running: "#3b8bd6",
    State.queued: "#9aa0a6",
}
