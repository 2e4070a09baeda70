"""The registries that configs name things in. All are children of mmengine's, scope `mmsparse`."""

import mmengine.registry as root
from mmengine.registry import Registry


def _child(parent: Registry, location: str) -> Registry:
    return Registry(parent.name, parent=parent, scope="mmsparse", locations=[location])


MODELS = _child(root.MODELS, "mmsparse.models")
DATASETS = _child(root.DATASETS, "mmsparse.datasets")
TRANSFORMS = _child(root.TRANSFORMS, "mmsparse.datasets")
METRICS = _child(root.METRICS, "mmsparse.evaluation")
