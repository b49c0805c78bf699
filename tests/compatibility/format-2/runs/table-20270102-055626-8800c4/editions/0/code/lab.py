TABLE = {"a": 1, "b": 2, "c": 3}
PLUGINS = []
UNSET = object()


def look_up(key):
    return TABLE[key]


def register(cls):
    PLUGINS.append(cls.__name__)
