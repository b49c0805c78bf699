"""What a call has depended on. A job with `cache=` records this, and the helper checks it before a result is reused.

Both must judge a file or a library in just the same way, so they share these modules.
"""
