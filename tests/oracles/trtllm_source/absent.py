"""Modules that TensorRT-LLM imports but that need a GPU, MPI or a server. Whatever is asked of them does nothing."""

import importlib.abc
import importlib.machinery
import sys
import types

from pydantic_core import core_schema

_UNWANTED = (
    "kv_cache_manager_v2",
    "modelopt",
    "pynvml",
    "transformers.tokenization_mistral_common",
    "tensorrt_llm._torch.modules.fla.utils",
)
"""These are installed, but fail or are slow to import."""


class _NothingType(type):
    __members__ = types.MappingProxyType({})

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _remember(cls, name)

    def __getitem__(cls, key):
        return cls

    def __iter__(cls):
        return iter(())

    def __call__(cls, *args, **keywords):
        decorates = cls.__base__ is Nothing and len(args) == 1 and isinstance(args[0], types.FunctionType)
        return args[0] if decorates else super().__call__(*args, **keywords)

    def __dir__(cls):
        return []


class Nothing(metaclass=_NothingType):
    """Serves as a class, a base class, a decorator, a context manager and a type in a pydantic model."""

    def __init__(self, *args, **keywords):
        pass

    def __getattr__(self, name):
        return getattr(Nothing, name) if not name.startswith("_") else object.__getattribute__(self, name)

    def __call__(self, *args, **keywords):
        return args[0] if len(args) == 1 and callable(args[0]) else self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.any_schema()


def _remember(owner, name):
    setattr(owner, name, member := type(name, (Nothing,), {}))
    return member


class EmptyModule(types.ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _remember(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The last resort, and only for an import statement in TensorRT-LLM's own files."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        is_its_own = frame.f_globals.get("__name__", "").startswith(("tensorrt_llm", "triton_kernels"))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_its_own else None

    def create_module(self, spec):
        return EmptyModule(spec.name)

    def exec_module(self, module):
        module.__version__ = "99.0"


def install():
    sys.meta_path.append(_Finder())
    sys.modules.update({name: EmptyModule(name) for name in _UNWANTED})
