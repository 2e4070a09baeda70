"""Installs the faces as an interpreter starts. `mmsparse run` puts this folder on PYTHONPATH."""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install_faces() -> None:
    # By location, since a checkout that is not installed is not on the script's path.
    package = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
    spec = importlib.util.spec_from_file_location("mmsparse", package)
    if "mmsparse" not in sys.modules and spec is not None and spec.loader is not None:
        sys.modules["mmsparse"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["mmsparse"])
    importlib.import_module("mmsparse.compat").install()


def _run_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if sys.version_info >= (3, 10):  # noqa: UP036 (a child may be some tool's older interpreter)
    _install_faces()
_run_hidden_sitecustomize()
