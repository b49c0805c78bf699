"""A call that imports any module. With it, all the modules beside a script travel, so it is not in work.py."""


def load(name):
    __import__(name)
    return name
