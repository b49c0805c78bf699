"""One trial, in a process of its own: `python -m benchmarks.trial MODULE.FUNCTION KEYWORDS_AS_JSON`."""

import importlib
import json
import sys

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    figures = getattr(importlib.import_module(f"benchmarks.{module}"), function)(**json.loads(sys.argv[2]))
    print(json.dumps(figures))
