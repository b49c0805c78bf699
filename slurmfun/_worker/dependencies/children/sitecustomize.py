"""Python runs this as it starts, in a child of a call with `cache=`. Any Python 3 must be able to read it."""

import json
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    invitation = json.loads(os.environ.get("SLURMFUN_TRAIL", "[null]"))
    if invitation[0] == list(sys.version_info[:2]):
        sys.path.insert(0, folder.rsplit("/", 4)[0])
        from slurmfun._worker.dependencies import children

        del sys.path[0]
        children.join(*invitation[1:])
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401 - This is the one that ours has hidden.
    except ImportError:
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    _start()
