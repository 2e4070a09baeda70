"""Writing clouds and their pre-labels as the folder that a labelling tool opens."""

from mmsparse.io.labelling.folder import ToolFolder
from mmsparse.io.labelling.in_place import LabelCloudFolder, SustechFolder
from mmsparse.io.labelling.uploaded import CvatFolder, SuperviselyFolder

TOOLS: dict[str, type[ToolFolder]] = {
    "labelcloud": LabelCloudFolder,
    "sustech": SustechFolder,
    "supervisely": SuperviselyFolder,
    "cvat": CvatFolder,
}
