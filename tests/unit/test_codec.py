"""What is stored in a ledger is fixed by the codec's tables, and not by the names in the code."""

import json
from dataclasses import replace

from support import ROOT

from slurmfun._format import codec, events, upgrades


def test_every_name_of_format_1_is_read_and_is_written_again_in_the_current_format():
    kinds = set()
    for root in (ROOT / "tests/compatibility/format-1").iterdir():
        manifest = upgrades.read_manifest((root / "manifest.json").read_bytes())
        for number, path in enumerate(sorted(root.glob("ledger/*.json"))):
            decoded = upgrades.read_entry(manifest, number, path.read_bytes())
            data = codec.encode(7, decoded, "")
            written = [event for event in json.loads(data)["events"] if event["event"] not in ("Added", "Closed")]
            for old, new in zip(json.loads(path.read_bytes())["events"], written, strict=True):
                assert holds(new, old | {"tasks": [0, old["tasks"]]} if "tasks" in old else old)
            current = [replace(each, is_recorded=True) if type(each) is events.Submitted else each for each in decoded]
            assert codec.decode(7, data) == upgrades.read_entry(manifest, 7, data) == current
            kinds.update(map(type, decoded))
    newer = {cls.__name__ for cls in set(events.Event.__subclasses__()) - kinds}
    for_workers = {"Retired", "PoolClosed", "PassedOn", "Adopted"}
    for_sizes = {"Measured", "Updated", "Changed", "Recalled"}
    assert newer == {
        "Recorded",
        "Lost",
        "Confirmed",
        "Reused",
        "Needs",
        "Linked",
        "ClassesCopied",
        *for_workers,
        *for_sizes,
    }


def holds(new, old):
    """Whether the new value has all that the old one has. The current format has more names."""
    return all(holds(new[name], value) for name, value in old.items()) if isinstance(old, dict) else new == old
