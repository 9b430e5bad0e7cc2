"""A hash of a Python value and of the user code that it depends on, stable across processes."""

import dataclasses
import dis
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from brainpace.io.files import compute_hash

PROJECT_PACKAGES = ("brainpace", "cl_ad", "rvfl_plus")
_SCALAR_TYPES = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_DYNAMIC_LOOKUP_NAMES = {"getattr", "vars", "globals", "eval", "__dict__"}


@cache
def _is_installation_directory(directory: Path) -> bool:
    """Return whether `directory` holds the standard library or installed distributions."""
    return (
        directory.name in ("site-packages", "dist-packages")
        or directory.resolve().is_relative_to(_STANDARD_LIBRARY)
        or any(directory.glob("*.dist-info"))
    )


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_importable(value: object) -> bool:
    """Return whether `value` is a module attribute under its own name, and so has no state."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    name = getattr(value, "__name__", None)
    return isinstance(name, str) and getattr(module, name, None) is value


class ValueHasher:
    """Hashes values recursively. Library code contributes its name, user code its bytecode.

    Args:
        user_package: A top-level package that counts as user code even if it is installed.
    """

    def __init__(self, user_package: str = "") -> None:
        self._is_user_package = dict.fromkeys((*PROJECT_PACKAGES, "builtins"), False)
        self._is_user_package |= {"__main__": True}
        if user_package not in ("", *PROJECT_PACKAGES):
            self._is_user_package[user_package] = True
        # Each value is stored with its hash, so that its id is not reused.
        self._visited: dict[int, tuple[object, str]] = {}

    def compute_hash(self, value: Any) -> str:
        """Return the hash of `value` as 32 hexadecimal digits."""
        if type(value).__name__ == "lazy_import":  # Python 3.15's placeholder in module globals.
            value = value.resolve()
        if type(value) in _SCALAR_TYPES:
            return compute_hash(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, f"cycle {type(value).__name__}"
            kind, *dependencies = self._list_dependencies(value)
            self._visited[id(value)] = (
                value,
                compute_hash(kind, *map(self.compute_hash, dependencies)),
            )
        return self._visited[id(value)][1]

    def _is_user_module(self, module_name: str | None) -> bool:
        package = (module_name or "builtins").partition(".")[0]
        if package not in self._is_user_package:
            spec = getattr(sys.modules.get(package), "__spec__", None)
            with suppress(ImportError, ValueError):
                spec = spec or importlib.util.find_spec(package)
            locations = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
            self._is_user_package[package] = not any(
                location in ("built-in", "frozen")
                or _is_installation_directory(Path(location).parent)
                for location in locations
                if location
            )
        return self._is_user_package[package]

    def _list_dependencies(self, value: Any) -> list[Any]:
        """Return a label for the kind of `value`, followed by the values that determine it."""
        value_type = type(value)
        if value_type in (tuple, list):
            return [value_type.__name__, *value]
        if value_type in (set, frozenset):
            return ["set", *sorted(map(self.compute_hash, value))]
        if value_type is dict:
            return ["dict", *sorted(self.compute_hash(item) for item in value.items())]
        if isinstance(value, CodeType):
            return self._list_code_dependencies(value)
        if isinstance(value, ModuleType):
            return self._list_module_dependencies(value, None)
        if isinstance(value, FunctionType):
            return self._list_function_dependencies(value)
        if isinstance(value, type):
            return self._list_class_dependencies(value)
        if isinstance(value, MethodType):
            return ["method", value.__func__, value.__self__]
        if isinstance(value, partial):
            return ["partial", value.func, value.args, value.keywords]
        if isinstance(value, property):
            return ["property", value.fget, value.fset]
        return self._list_instance_dependencies(value)

    def _list_code_dependencies(self, code: CodeType) -> list[Any]:
        """Line numbers, comments and docstrings are excluded."""
        instructions: list[tuple[str, Any]] = []
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_NAME" and instruction.argval in (
                "__firstlineno__",
                "__doc__",
                "__module__",
            ):
                instructions.pop()
            else:
                instructions.append((instruction.opname, instruction.argval))
        argument_count = code.co_argcount + code.co_kwonlyargcount
        return ["code", code.co_varnames[:argument_count], code.co_exceptiontable, instructions]

    def _list_module_dependencies(self, module: ModuleType, names: set[str] | None) -> list[Any]:
        """`names` are the attributes that the referring code can access; None for all."""
        if not self._is_user_module(module.__name__):
            return ["library module", module.__name__]
        return ["module", self._select_variables(vars(module), names, names, {module.__name__})]

    def _select_variables(
        self,
        namespace: Mapping[str, Any],
        names: set[str] | None,
        attribute_names: set[str] | None,
        enclosing_modules: set[str],
    ) -> list[tuple[str, Any]]:
        """Return the variables `names`, with each user module reduced to its `attribute_names`."""
        variables = []
        for name in sorted(namespace.keys() if names is None else names & namespace.keys()):
            value = namespace[name]
            if isinstance(value, ModuleType) and self._is_user_module(value.__name__):
                visited = enclosing_modules | {value.__name__}
                # A module that is passed on as a whole has no attribute in the referring code.
                used = attribute_names if (attribute_names or set()) & vars(value).keys() else None
                is_cycle = visited == enclosing_modules
                value = (
                    None if is_cycle else self._select_variables(vars(value), used, used, visited)
                )
            if not _is_dunder(name):
                variables.append((name, value))
        return variables

    def _import_user_modules(self, function: FunctionType) -> dict[str, ModuleType]:
        """Return the user modules that the body of `function` imports, by name."""
        modules = {}
        for code in _iterate_code_objects(function.__code__):
            instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
            for index, instruction in enumerate(instructions):
                if instruction.opname != "IMPORT_NAME":
                    continue
                level, from_names = (i.argval for i in instructions[index - 2 : index])
                name = "." * level + instruction.argval
                with suppress(ImportError):
                    name = importlib.util.resolve_name(
                        name, function.__globals__.get("__package__")
                    )
                    if self._is_user_module(name):
                        __import__(name, fromlist=from_names or ())
                        modules[f"import {name}"] = sys.modules[name]
        return modules

    def _list_function_dependencies(self, function: FunctionType) -> list[Any]:
        module_name = function.__globals__.get("__name__", "__main__")
        is_user_code = self._is_user_module(module_name)
        library_name = f"{module_name.partition('.')[0]} {function.__code__.co_qualname}"
        if not self._is_user_module(function.__module__) and _is_importable(function):
            return ["library function", function.__module__.partition(".")[0], function.__name__]
        closure = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The cell is empty.
                closure[name] = cell.cell_contents
        defaults = function.__defaults__, function.__kwdefaults__
        if not is_user_code:
            return ["library closure", library_name, list(closure.values()), defaults]
        code_objects = list(_iterate_code_objects(function.__code__))
        names = {name for code in code_objects for name in code.co_names}
        global_names = {
            instruction.argval
            for code in code_objects
            for instruction in dis.get_instructions(code)
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        }
        local_variables = closure | self._import_user_modules(function)
        attribute_names = None if names & _DYNAMIC_LOOKUP_NAMES else names
        select = partial(
            self._select_variables, attribute_names=attribute_names, enclosing_modules=set()
        )
        return [
            "function",
            function.__code__,
            defaults,
            select(local_variables, None),
            select(function.__globals__, None if names & {"globals", "eval"} else global_names),
            select(vars(function), None),
        ]

    def _list_class_dependencies(self, cls: type) -> list[Any]:
        if not self._is_user_module(cls.__module__):
            return ["library class", cls.__module__.partition(".")[0], cls.__qualname__]
        # Other special attributes are metadata, and some of them are created on first use.
        attributes = {
            name: value
            for name, value in vars(cls).items()
            if not _is_dunder(name)
            or (isinstance(value, FunctionType | staticmethod) and "annotate" not in name)
        }
        return ["class", cls.__bases__, attributes]

    def _list_instance_dependencies(self, value: Any) -> list[Any]:
        value_type = type(value)
        package = value_type.__module__.partition(".")[0]
        if package == "pandas" and hasattr(value, "to_csv"):
            return ["table", value.to_csv()]
        if isinstance(value, np.ndarray | np.generic) or value_type.__name__ == "ArrayImpl":
            array = np.asarray(value)
            content = array.tolist() if array.dtype.hasobject else compute_hash(array)
            return ["array", str(array.dtype), content]
        if package in PROJECT_PACKAGES and dataclasses.is_dataclass(value):
            # Fields at their default are omitted, so that a release can add fields.
            fields = {
                field.name: getattr(value, field.name)
                for field in dataclasses.fields(value)
                if getattr(value, field.name) is not field.default
            }
            return ["dataclass", value_type, fields]
        if _is_importable(value) and not self._is_user_module(value.__module__):
            return ["library function", value.__module__.partition(".")[0], value.__name__]
        if hasattr(value, "__wrapped__"):  # jax.jit, jax.custom_vjp, functools.cache, classmethod.
            rules = [getattr(value, name, None) for name in ("jvp", "fwd", "bwd")]
            return ["wrapper", value_type, value.__wrapped__, rules]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # Locks, open files and other objects with no value.
            return ["opaque", value_type]
        parts = [reduced] if isinstance(reduced, str) else reduced
        return ["object", value_type, *(list(p) if isinstance(p, Iterator) else p for p in parts)]
