"""Makes the faces importable under the names of the modules that they stand in for.

A sparse library is always replaced. A project's extension is replaced unless it is there and loads.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

_FACES = {
    "spconv": f"{__package__}.spconv",
    "MinkowskiEngine": f"{__package__}.minkowski",
    "pointops": f"{__package__}.pointops",
    "pointops2": f"{__package__}.pointops",
}
# By the end of a module's dotted name.
EXTENSIONS = {
    "mmcv._ext": "mmcv.ext",
    "spconv.sparse_conv_ext": "mmcv.sparse_conv_ext",
    "pointops_cuda": "paconv.pointops_cuda",
    "pcdet.version": "openpcdet.version",
    "bev_pool.bev_pool_ext": "openpcdet.bev_pool",
    "ingroup_inds_cuda": "openpcdet.ingroup_inds",
    "iou3d_nms_cuda": "openpcdet.iou3d_nms",
    "pointnet2_batch_cuda": "openpcdet.pointnet2_batch",
    "pointnet2_stack_cuda": "openpcdet.pointnet2_stack",
    "roiaware_pool3d_cuda": "openpcdet.roiaware_pool3d",
    "roipoint_pool3d_cuda": "openpcdet.roipoint_pool3d",
    "kitti_object_eval_python.rotate_iou": "openpcdet.rotate_iou",
    "kitti_utils.rotate_iou": "openpcdet.rotate_iou",
}
# Served like extensions, once the second module is imported. Of the last two we have too little
# for other programs, which may have a way to do without them.
_PACKAGES = {
    "torch_scatter": "sys",
    "torchsparse": "sys",
    "torch_cluster": "pointcept",
    "flash_attn": "pointcept",
}
# A repository's copy of a library, which would build itself: by its ending, and a word in its text.
_COPIES = {
    "pointops.functions.pointops": ("new_offset", "pointops"),
    "pointops2.functions.pointops": ("new_offset", "pointops"),
    "paconv_lib.functional": ("assign_score_withk", "paconv.scenes"),
    "cuda_lib.functional": ("assign_score_withk", "paconv.objects"),
}
_CUDA_WRAPPERS = (
    "mmdet3d.models.data_preprocessors.data_preprocessor",
    "mmcv.ops.furthest_point_sample",
    "mmcv.ops.knn",
    "mmcv.ops.points_in_boxes",
)
LIST_VARIABLE, KEEP_VARIABLE = "MMSPARSE_LIST_REPLACED", "MMSPARSE_KEEP"

# Several unlike libraries go by these names, and they share no objects with the other faces.
_MAY_STAY = ("pointops", "pointops2")

# Submodules of the real libraries, all of whose names a face has at its top level.
_FLATTENED = {
    "spconv": ["pytorch"],
    "torch_scatter": ["composite", "scatter", "segment_coo", "segment_csr", "utils"],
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
    found = dict.fromkeys(_FLATTENED.get(library, ()), face)
    for info in pkgutil.walk_packages(getattr(face, "__path__", []), prefix):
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


def _ending_of(name: str, endings: Iterable[str]) -> str | None:
    return next((end for end in endings if name == end or name.endswith(f".{end}")), None)


def _is_kept(name: str) -> bool:
    kept = os.environ.get(KEEP_VARIABLE, "").lower().split(",")
    return name.lower().partition(".")[0] in {one.strip().partition(".")[0] for one in kept}


def _way_to_serve(name: str, path: Sequence[str] | None) -> Callable[[], None] | None:
    """What puts the module `name` into `sys.modules`, or None if we leave it alone."""
    if _is_kept(name):
        return None
    if name in _FACES:
        return partial(_replace, name, _FACES[name], _real_spec(name, path))
    if name in _PACKAGES and _PACKAGES[name] in sys.modules:
        return partial(_serve_extension, name, name, _real_spec(name, path))
    if ending := _ending_of(name, EXTENSIONS):
        return partial(_serve_extension, name, EXTENSIONS[ending], _real_spec(name, path))
    if (ending := _ending_of(name, _COPIES)) and (real := _real_spec(name, path)) and real.origin:
        word, ours = _COPIES[ending]
        with open(real.origin, "rb") as source:
            known = word.encode() in source.read()
        return partial(_replace, name, f"{__package__}.{ours}", real) if known else None
    if name in _CUDA_WRAPPERS and (real := _real_spec(name, path)):
        return partial(_serve_mmcv_wrapper, real)
    return None


class _FaceImporter:
    """Gives the face's own module objects, so that a class is the same under either name."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        serve = None if name.startswith("mmsparse.") else _way_to_serve(name, path)
        if serve is None:
            return None
        return ModuleSpec(name, self, loader_state=serve, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        assert placeholder.__spec__ is not None
        placeholder.__spec__.loader_state()


def _replace(library: str, ours: str, real: ModuleSpec | None) -> None:
    face = importlib.import_module(ours)
    for name, module in _submodules(library, face).items():
        sys.modules[f"{library}.{name}"] = module
        if "." not in name and not hasattr(face, name):  # a class may have a module's name
            setattr(face, name, module)
    sys.modules[library] = face
    _report(library, "is ours" + (f", in place of {real.origin}" if real and real.origin else ""))


def _serve_extension(name: str, ours: str, real: ModuleSpec | None) -> None:
    if real is not None and real.origin is not None:  # a bare folder has none
        try:
            _run(real)
            _report(name, f"stays {real.origin}")
            return
        except Exception as error:  # as when it was built for another torch, or numba fails
            fault = f"{real.origin} does not load: {error}"
            warnings.warn(f"mmsparse stands in for {name}, since {fault}", stacklevel=2)
    _replace(name, f"{__package__}.{ours}", real)


def _serve_mmcv_wrapper(real: ModuleSpec) -> None:
    from .mmcv import ext, wrappers

    module = _run(real)
    if sys.modules.get("mmcv._ext") is ext:
        wrappers.amend(module)


_IMPORTER = _FaceImporter()


def install() -> None:
    """From now on, the sparse libraries and other projects' extensions import as ours.

    spconv, MinkowskiEngine and pointops always do, and the others unless a real one loads. Packages
    in the environment variable `MMSPARSE_KEEP`, with commas between them, are left alone.

    It imports no face, and affects this interpreter only. Calling it again does nothing. It raises
    a `RuntimeError` if the real spconv or MinkowskiEngine is imported already.
    """
    for library, face in _FACES.items():
        loaded = sys.modules.get(library)
        if loaded is None or loaded is sys.modules.get(face) or _is_kept(library):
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
