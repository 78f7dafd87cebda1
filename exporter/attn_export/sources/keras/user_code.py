"""Run a Python file that the user named. Nothing else that we open can run code."""

import inspect
import random
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import keras

from attn_export.model.original import keras_message
from attn_export.model.patches import float32_by_default
from attn_export.options import CustomObjects
from attn_runtime.errors import AttnError


@contextmanager
def _running(file: Path, module: str | None = None) -> Iterator[dict[str, Any]]:
    if not file.is_file():
        raise AttnError(f"{file} does not exist. Expected a Python file.")
    folder, state = str(file.resolve().parent), random.getstate()
    sys.path.insert(0, folder)  # as `python file.py` would, for the file's own imports
    random.seed(0)  # Keras draws initial weights from this, and `check --data` needs the same ones again
    try:
        with float32_by_default():  # a training script may well set a global policy
            yield runpy.run_path(str(file), run_name=module)
    except AttnError:
        raise
    except (Exception, SystemExit) as error:  # users' code may raise anything
        raise AttnError(f"{file} raised {type(error).__name__}: {keras_message(error)}") from error
    finally:
        random.setstate(state)
        sys.path.remove(folder)


def is_from_keras_2(thing: Any) -> bool:
    kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
    return any(kind.__module__.startswith("tf_keras.") for kind in kinds)


def named_object(source: str) -> Any:
    """The layer or model that `file.py:name` is, or returns."""
    file, _, name = source.rpartition(":")
    with _running(Path(file)) as defined:
        found = defined.get(name)
        if isinstance(found, keras.layers.Layer) or (is_from_keras_2(found) and not isinstance(found, type)):
            return found
        if not callable(found):
            problem = f"defines no layer, model or function {name}"
        elif needed := _required_arguments(found):
            kind = "class" if isinstance(found, type) else "function"
            problem = f"defines {name} as a {kind} that needs {', '.join(needed)}"
        else:
            return found()
    built = [
        f"{file}:{key}" for key, one in defined.items() if isinstance(one, keras.layers.Layer) and one.built
    ]
    such_as = f", such as {' or '.join(built)}" if built else ""
    raise AttnError(
        f"{file} {problem}. Name a layer or model that has its weights{such_as}; "
        "or a function that takes no arguments and returns one."
    )


def _required_arguments(function: Any) -> list[str]:
    is_class = isinstance(function, type)  # a layer's class hides them behind its __new__
    parameters = list(inspect.signature(function.__init__ if is_class else function).parameters.values())
    return [
        one.name
        for one in (parameters[1:] if is_class else parameters)
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


@contextmanager
def _tf_keras_as_keras_3(folder: Path) -> Iterator[None]:
    """Code that imports `tf_keras` gets Keras 3. Its own modules, in `folder`, are forgotten afterwards."""

    def is_affected(name: str) -> bool:
        top = name.partition(".")[0]
        is_own = name not in before and any(
            (folder / one).exists() for one in (f"{top}.py", f"{top}/__init__.py")
        )
        return top == "tf_keras" or (is_own and top not in before)

    before = set(sys.modules)
    hidden = {name: sys.modules.pop(name) for name in before if name.split(".")[0] == "tf_keras"}
    sys.modules["tf_keras"] = import_module("keras._tf_keras.keras")  # what `tensorflow.keras` is
    try:
        yield
    finally:
        for name in list(filter(is_affected, list(sys.modules))):
            del sys.modules[name]
        sys.modules.update(hidden)


def place_of(name: str, thing: Any) -> str:
    """module:name, by which another process can import a class or a function."""
    module, inside = getattr(thing, "__module__", "__main__"), getattr(thing, "__qualname__", "<")
    if module == "__main__" or "<" in inside or not getattr(sys.modules.get(module), "__spec__", None):
        raise AttnError(
            f"a file from Keras 2 is judged by tf-keras in another process, which cannot import {name!r}. "
            "Define it at the top level of a module that you import, or of a file: custom_objects='FILE.py'."
        )
    return f"{module}:{inside}"


def on_keras_3(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Classes that were written for tf_keras, defined again. Stock ones are left out."""
    found, modules = {}, dict[str, dict[str, Any]]()
    for name, thing in objects.items():
        if not is_from_keras_2(thing):
            found[name] = thing
        elif not thing.__module__.startswith("tf_keras."):
            module, _, inside = place_of(name, thing).partition(":")
            if module not in modules:
                file = Path(inspect.getfile(thing))
                with _tf_keras_as_keras_3(file.parent), _running(file, module) as defined:
                    modules[module] = defined
            first, *rest = inside.split(".")
            found[name] = reduce(getattr, rest, modules[module][first])
    return found


def objects_of(given: CustomObjects, for_keras_2: bool) -> dict[str, Any]:
    """Classes and functions by name, as Keras's loader takes them."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    file = Path(given)
    with (
        _tf_keras_as_keras_3(file.resolve().parent) if for_keras_2 else nullcontext(),
        _running(file) as defined,
    ):
        # A file's imports from Keras would shadow whatever else Keras knows by those names.
        own = (item for item in defined.items() if callable(item[1]))
        return {
            name: one for name, one in own if not str(getattr(one, "__module__", "")).startswith("keras.")
        }
