"""The names in a stream's entry points. docs/bundle-format.md explains each."""

STEP, START = "step", "start"  # entry points, and what the names of the model's own tensors start with there
NEW, CACHE = "new", "cache"  # the step's axes
ENTRY = "place/entry"  # picks among an ONNX file's entry points, in the order of the manifest
POSITIONS, WANTED, LAST = "place/positions", "place/wanted", "place/last"  # the last is of format version 2
MAX_WANTED = 4  # positions whose logits one step gives
COUNT, AGE, WINDOW = "place/count", "place/age", "place/window"
DISTANCES, NEW_DISTANCES = "place/distances", "place/new_distances"
# The kinds of state, as in `state/carried_sum_0`: the last few inputs, a cell's state, and a running sum.
HISTORY, RECURRENT, SUM = "carried", "carried_recurrent", "carried_sum"


def distances_name(cache_axis: str) -> str:
    """Layers with a sliding window have a shorter cache, on an axis such as `cache_640`."""
    return DISTANCES + cache_axis.removeprefix(CACHE)
