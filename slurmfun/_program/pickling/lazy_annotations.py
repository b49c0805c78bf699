"""Pickling annotations from Python 3.14 on, where they are evaluated only when something asks for them.

An annotation may then use a name that is not defined, which is usual for one that is imported under
`if TYPE_CHECKING`. Here annotations are evaluated as far as they can be, and an undefined name travels as a forward
reference.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

ARE_LAZY = sys.version_info >= (3, 14)


def of(owner: type | FunctionType) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return owner.__annotations__


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature | None:
    """None for a compiled function that does not tell."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped, **options)
    except (TypeError, ValueError):
        return None


def reduce_forward_reference(reference: Any) -> Any:
    """Only its text travels. It also holds all the globals of its module, which may be large or unpicklable."""
    keywords = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    cls: Callable[..., Any] = type(reference)
    return functools.partial(cls, **keywords), (reference.__forward_arg__,)
