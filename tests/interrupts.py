"""Interrupts some work at each place where Python would run a signal handler."""

import itertools
import sys


def after_each_interrupt(work, file=""):
    """Yields after each run that was cut short, in the files whose paths end so."""
    for turn in itertools.count():
        if not _is_interrupted(work, file, turn):
            break
        yield
    assert turn > 0


def _is_interrupted(work, file, turn):
    places = itertools.count()

    def profiler(frame, event, _):
        is_place = event in ("call", "c_return") and frame.f_code.co_filename.endswith(file)
        if is_place and next(places) == turn:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profiler)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False
