"""`functools.cached_property`, as it is from Python 3.12 on.

Before that it has one lock for all instances, and a child that is forked while another thread holds
the lock waits for ever. Without it, two threads may both compute a value.
"""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
