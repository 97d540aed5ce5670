import itertools
import sys
import threading

import pytest

from fastpipe.support.parallel import map_ahead


def test_results_come_in_order_and_an_error_at_its_place():
    results = map_ahead(lambda n: 12 // (4 - n), range(9), 3)
    assert list(itertools.islice(results, 4)) == [3, 4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_stuck_work_times_out():
    release = threading.Event()
    with pytest.raises(TimeoutError, match=r"timeout=0\.01"):
        next(map_ahead(lambda _: release.wait(), [0], 1, timeout=0.01))
    release.set()


def test_an_interrupt_after_any_call_ends_the_threads():
    endings = []

    def interrupted_at(place):
        events = itertools.count()

        def interrupt(frame, event, argument):
            if event == "c_return" and next(events) == place:
                raise KeyboardInterrupt

        results = map_ahead(abs, range(9), 2)
        next(results)  # every thread has started
        sys.setprofile(interrupt)
        try:
            return list(itertools.islice(results, 3))
        except KeyboardInterrupt:
            return None
        finally:
            sys.setprofile(None)
            results.close()

    before = threading.active_count()
    main = threading.Thread(
        target=lambda: endings.extend(map(interrupted_at, range(80))), daemon=True
    )
    main.start()
    main.join(60)
    assert endings[0] is None and endings[79:] == [[1, 2, 3]]
    assert threading.active_count() <= before
