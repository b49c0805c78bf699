"""Recording what each call depends on. A job without `cache=` records nothing.

`hooks.py` hears what the process does, `observer.py` turns that into sightings, and `recording.py` makes each call's
record from those.
"""
