"""Makes the faces importable under the names of the modules that they stand in for.

A sparse library is always replaced. A project's extension is replaced unless it is there and loads.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_FACES = {
    "spconv": f"{__package__}.spconv",
    "MinkowskiEngine": f"{__package__}.minkowski",
    "pointops": f"{__package__}.pointops",
    "pointops2": f"{__package__}.pointops",
}
# By the end of a module's dotted name.
EXTENSIONS: dict[str, str] = {}
LIST_VARIABLE = "MMSPARSE_LIST_REPLACED"

# Several unlike libraries go by these names, and they share no objects with the other faces.
_MAY_STAY = ("pointops", "pointops2")

# Submodules of the real libraries, all of whose names a face has at its top level.
_FLATTENED = {
    "spconv": ["pytorch"],
    "pointops": ["functions", "functions.pointops", "pointops"],
    "pointops2": ["functions", "functions.pointops", "pointops"],
    "MinkowskiEngine": [
        "MinkowskiBroadcast", "MinkowskiChannelwiseConvolution", "MinkowskiCommon",
        "MinkowskiConvolution", "MinkowskiCoordinateManager", "MinkowskiInterpolation",
        "MinkowskiKernelGenerator", "MinkowskiNetwork", "MinkowskiNonlinearity",
        "MinkowskiNormalization", "MinkowskiOps", "MinkowskiPooling", "MinkowskiPruning",
        "MinkowskiSparseTensor", "MinkowskiTensor", "MinkowskiTensorField", "MinkowskiUnion",
    ],
}  # fmt: skip


def _submodules(library: str, face: ModuleType) -> dict[str, ModuleType]:
    import pkgutil  # here, since every interpreter under `mmsparse run` imports this module

    prefix = f"{face.__name__}."
    found = dict.fromkeys(_FLATTENED[library], face)
    for info in pkgutil.walk_packages(face.__path__, prefix):
        found[info.name.removeprefix(prefix)] = importlib.import_module(info.name)
    for name, value in vars(face).items():
        if isinstance(value, ModuleType) and value.__name__.startswith(prefix):
            found[name] = value
    if library == "spconv":  # 2.x keeps under spconv.pytorch what 1.x keeps at the top
        found |= {f"pytorch.{name}": module for name, module in found.items() if module is not face}
    return found


def _report(name: str, what: str) -> None:
    if os.environ.get(LIST_VARIABLE):
        print(f"mmsparse: {name} {what}", file=sys.stderr)


def _real_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = (finder for finder in sys.meta_path if finder is not _IMPORTER)
    return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


def _run(spec: ModuleSpec) -> ModuleType:
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _extension_for(name: str) -> str | None:
    endings = (end for end in EXTENSIONS if name == end or name.endswith(f".{end}"))
    return next((f"{__package__}.{EXTENSIONS[end]}" for end in endings), None)


class _FaceImporter:
    """Gives the face's own module objects, so that a class is the same under either name."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in _FACES and _extension_for(name) is None:
            return None
        real = _real_spec(name, path)
        return ModuleSpec(name, self, loader_state=real, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        assert placeholder.__spec__ is not None
        name, real = placeholder.__name__, placeholder.__spec__.loader_state
        if name in _FACES:
            _serve_library(name, real)
        else:
            _serve_extension(name, real)


def _serve_library(library: str, real: ModuleSpec | None) -> None:
    face = importlib.import_module(_FACES[library])
    for name, module in _submodules(library, face).items():
        sys.modules[f"{library}.{name}"] = module
        if "." not in name and not hasattr(face, name):  # a class may have a module's name
            setattr(face, name, module)
    sys.modules[library] = face
    _report(library, "is ours" + (f", in place of {real.origin}" if real and real.origin else ""))


def _serve_extension(name: str, real: ModuleSpec | None) -> None:
    why = ""
    if real is not None and real.origin is not None:  # a bare folder has none
        try:
            _run(real)
            _report(name, f"stays {real.origin}")
            return
        except (ImportError, OSError) as error:  # as when it was built for another torch
            why = f", since {real.origin} does not load: {error}"
            warnings.warn(f"mmsparse stands in for {name}{why}", stacklevel=2)
    sys.modules[name] = importlib.import_module(str(_extension_for(name)))
    _report(name, f"is ours{why}")


_IMPORTER = _FaceImporter()


def install() -> None:
    """From now on, `spconv`, `MinkowskiEngine`, `pointops` and `pointops2` import as our faces.

    It imports no face, and affects this interpreter only. Calling it again does nothing. It raises
    a `RuntimeError` if the real spconv or MinkowskiEngine is imported already.
    """
    for library, face in _FACES.items():
        loaded = sys.modules.get(library)
        if loaded is None or loaded is sys.modules.get(face):
            continue
        problem = (
            f"{library} is already imported, from {getattr(loaded, '__file__', loaded)}; call"
            " mmsparse.compat.install() before that import, or start with `mmsparse run`"
        )
        if library not in _MAY_STAY:
            raise RuntimeError(problem)
        warnings.warn(problem, stacklevel=2)
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
