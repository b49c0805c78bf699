"""Recording what each call depends on. Only a job with `cache=` imports this.

`hooks.py` hears what the process does, `observer.py` turns that into sightings, and `recording.py` makes each call's
record from those.
"""
