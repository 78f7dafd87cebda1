"""Interrupt a model at random lines. It needs only the runtime, so it runs on the oldest interpreters too.

    python interrupts.py BUNDLE EXPECTED.npz WINDOW ROUNDS

EXPECTED holds `x` and the right outputs `y` for a few sequences, and any inputs that come whole.
"""

import random
import sys
import threading

import numpy as np

import attn_runtime
from attn_runtime.bundle.hops import Pace
from attn_runtime.interpreters import backends

TRACED = ("attn_runtime", "interpreter.py", "onnxruntime", "contextlib")


class Interrupter:
    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), {}
        self.kept = []  # as a notebook keeps tracebacks, with every view that their frames hold

    def completes(self, kind, action):
        """Run `action`, and in half of the calls stop it at one of as many lines as such a call has had."""
        count, error = 0, self.random.choice([KeyboardInterrupt, KeyboardInterrupt, MemoryError])
        stop = self.random.randrange(2 * self.lines.get(kind, 100))

        def trace(frame, event, argument):
            nonlocal count
            code = frame.f_code
            if code.co_name == "__del__" or not any(part in code.co_filename for part in TRACED):
                return None
            count += event == "line"
            if count > stop:
                raise error
            return trace

        sys.settrace(trace)
        try:
            action()
        except error as caught:
            self.kept.append(caught)
            self.lines[kind] = max(self.lines.get(kind, 100), count)
            return False
        finally:
            sys.settrace(None)
        self.lines[kind] = count
        return True


def in_another_thread(action):
    """A lock that this thread has kept would stop it."""
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(30)
    assert results, "a later call hangs or fails"
    return results[0]


def main(bundle, expected, window, rounds):
    backends.STEP_GRAPH_BYTES = 0  # so graphs are dropped, as a large model's are
    model, data = attn_runtime.load(bundle, threads=1), dict(np.load(expected))
    xs, ys = data.pop("x"), data.pop("y")
    streams = [model.stream(data or None, window=int(window) or None) for _ in xs]
    (name,), length = (spec.name for spec in streams[0].signature.inputs), xs.shape[1]
    interrupter, suspects, outcomes = Interrupter(0), set(), set()
    choice, whole = interrupter.random.choice, {name: xs[:1, : streams[0].limit or 24], **data}
    hops = model.bundle.manifest.entry("step").hops
    pace = next(iter(hops.sequences.values())) if hops else Pace()
    answer = next(iter(model.run(whole).values()))

    def is_right(outputs, wanted):
        return np.allclose(next(iter(outputs.values())), wanted, atol=3e-4)

    def take(number, method, count):
        stream, at = streams[number], streams[number].position
        outputs = getattr(stream, method)(xs[number : number + 1, at : at + count])
        wanted = ys[number : number + 1, pace.count(at) : pace.count(at + count)]
        assert is_right(outputs, wanted if method == "feed" else wanted[:, -1:]), f"wrong at {at}"
        assert stream.position == at + count

    def trim(stream, count):
        at = stream.position
        try:
            interrupter.completes("trim", lambda: stream.trim(count))
        except attn_runtime.AttnError as error:
            assert "reset()" in str(error) and stream.position == at
        assert stream.position in (at - count, at)

    for _ in range(int(rounds)):
        number = choice(range(len(streams)))
        stream, kind = streams[number], choice(["feed"] * 8 + ["advance"] * 4 + ["run", "reset", "trim"])
        at = stream.position
        count = min(choice([1, 1, 1, 2, 20]), length - at)
        if kind == "run":
            interrupter.completes(kind, lambda: model.run(whole))
            assert is_right(in_another_thread(lambda: model.run(whole)), answer)
        elif kind == "reset" or not count:
            if interrupter.completes("reset", lambda stream=stream: stream.reset(data or None)):
                suspects.discard(number)
            assert stream.position in (0, at)
        elif kind == "trim":
            trim(stream, min(count, at))
        elif number in suspects:
            suspects.remove(number)
            in_another_thread(lambda task=(number, kind, count): take(*task))
        elif not interrupter.completes(count, lambda task=(number, kind, count): take(*task)):
            suspects.add(number)
            assert at <= stream.position <= at + count
            outcomes.add(stream.position > at)
    assert outcomes == {False, True}, "interrupts should fall both before and after a step counts"
    print(len(interrupter.kept), "interrupts")


if __name__ == "__main__":
    main(*sys.argv[1:])
