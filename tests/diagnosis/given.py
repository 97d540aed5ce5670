"""Measurements made up for a test, in milliseconds."""

from fastpipe.diagnosis.measure.measurements import BatchValue, Measurements, Setup, Timing, Trace


def ms(value, noise=0.0, steps=100):
    if value is None or isinstance(value, Timing):
        return value
    return Timing(value / 1000, noise / 1000, steps)


def given(real, host, device=None, *, busy, alone=None, contended=None, on="cuda:0", **others):
    """Unless told otherwise, the loop waits for as long as the loader costs."""
    step = ms(device or host).seconds
    trace = {"seconds": step * 1.2, "operations": 2000, **others.pop("trace", {})}
    setup = {"machine": {"cores": 8}, **others.pop("setup", {})}
    others.setdefault("waiting", max(0.0, ms(real).seconds - ms(host).seconds) if real else 0.0)
    return Measurements(
        device=on,
        real=ms(real),
        host_replay=ms(host),
        device_replay=ms(device),
        loader_alone=ms(alone),
        contended=ms(contended),
        trace=Trace(busy=None if busy is None else busy / 1000, **trace),
        setup=Setup(**setup),
        **others,
    )


def images(dtype="float32", *, pinned=False, shape=(64, 3, 128, 128)):
    size = (4 if dtype == "float32" else 1) * 64 * 3 * 128 * 128
    return BatchValue("batch[0]", list(shape), dtype, "cpu", pinned, size)
