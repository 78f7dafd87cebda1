"""Child process: `FILE ESTIMATE` prints the smallest arena in which TFLite Micro runs the file."""

import os
import sys
from pathlib import Path

ALIGNMENT = 16

if __name__ == "__main__":
    from tflite_micro import runtime

    content, low, high = Path(sys.argv[1]).read_bytes(), 0, 4 * int(sys.argv[2]) // ALIGNMENT

    def load(steps: int) -> runtime.Interpreter:
        return runtime.Interpreter.from_bytes(content, arena_size=steps * ALIGNMENT)

    load(high)
    while high - low > 1:
        middle = (low + high) // 2
        if not (process := os.fork()):  # too small an arena can crash it
            os.close(2)
            try:
                load(middle)
                os._exit(0)
            finally:
                os._exit(1)
        low, high = (middle, high) if os.waitpid(process, 0)[1] else (low, middle)
    print(high * ALIGNMENT)
