"""What is stored in a ledger is fixed by the codec's tables, and not by the names in the code."""

import json

from support import ROOT

from slurmfun._format import codec, events


def test_format_1_is_written_exactly_as_the_release_wrote_it():
    kinds = set()
    for root in (ROOT / "tests/compatibility/format-1").iterdir():
        manifest = json.loads((root / "manifest.json").read_text())
        for number, path in enumerate(sorted(root.glob("ledger/*.json"))):
            stored, decoded = json.loads(path.read_bytes())["events"], codec.decode(manifest, number, path.read_bytes())
            assert json.loads(codec.encode(manifest, number, decoded, ""))["events"] == stored
            assert codec.decode({"format": 2}, 7, codec.encode({"format": 2}, 7, decoded, "")) == decoded
            kinds.update(map(type, decoded))
    newer = {cls.__name__ for cls in set(events.Event.__subclasses__()) - kinds}
    for_workers = {"Retired", "PoolClosed", "PassedOn", "Adopted"}
    assert newer == {"Recorded", "Lost", "Confirmed", "Reused", "Needs", "Linked", "ClassesCopied", *for_workers}
