import threading

from fastpipe.support.cached import cached_property


def test_no_thread_holds_a_lock_while_it_computes_a_value():
    """A forked child would inherit that lock, and never get it."""

    class Outer:
        def __init__(self, inner=None):
            self.inner = inner

        @cached_property
        def value(self):
            if self.inner is None:
                return [1]
            thread = threading.Thread(target=lambda: self.inner.value, daemon=True)
            thread.start()
            thread.join(5)
            return [not thread.is_alive()]

    outer = Outer(Outer())
    assert outer.value == [True] and outer.value is outer.value
