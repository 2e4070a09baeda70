"""The colour of a class, which follows from its name and from nothing else."""

import re
import zlib

# Classes of one data set are well apart. Only names that mean the same share a colour.
_NAMES = {
    "#5b6470": "unlabelled, unlabeled, unassigned, never classified, dontcare",
    "#27405e": "not scored",
    # LAS, as survey software draws it
    "#a8adb5": "unclassified",
    "#a8703a": "ground",
    "#c2ee8a": "low vegetation",
    "#5fd04a": "medium vegetation",
    "#1f9440": "high vegetation",
    "#e8392e": "building",
    "#ff2bd6": "low noise, noise",
    "#2f7bff": "water",
    "#9c3d62": "rail",
    "#76709e": "road surface, road",
    "#ffd9b8": "wire guard",
    "#fff23d": "wire conductor",
    "#ff9a1f": "transmission tower",
    "#2ee6e0": "wire connector",
    "#e0a0e8": "bridge deck",
    "#a42bf0": "high noise",
    # KITTI and nuScenes
    "#ffb000": "car",
    "#ff6fa5": "pedestrian, person",
    "#3df0b0": "cyclist, bicyclist",
    "#38bdf8": "truck",
    "#b65cff": "van",
    "#4263ff": "bus",
    "#1fa89a": "tram",
    "#ffd0e8": "person sitting",
    "#9aa8c0": "misc",
    "#f4f48a": "construction vehicle",
    "#b8825c": "trailer",
    "#8ff7ff": "bicycle",
    "#f02be0": "motorcycle",
    "#8fc72a": "barrier",
    "#ff6a2b": "traffic cone",
    # SemanticKITTI
    "#9a5cff": "other vehicle",
    "#3a50e8": "motorcyclist",
    "#1a9aa0": "parking",
    "#c5b3ff": "sidewalk",
    "#a8456e": "other ground",
    "#a3a82a": "fence",
    "#2aa02a": "vegetation",
    "#94581f": "trunk",
    "#b4e678": "terrain",
    "#fff0c8": "pole",
    "#f0f020": "traffic sign",
    # Rooms, as in S3DIS
    "#9fd0f0": "ceiling",
    "#b08050": "floor",
    "#d8c8a0": "wall",
    "#20d0a0": "beam",
    "#e8e030": "column",
    "#3090f0": "window",
    "#e07020": "door",
    "#a060e0": "table",
    "#e03050": "chair",
    "#f090d0": "sofa",
    "#60b030": "bookcase",
    "#208080": "board",
    "#8890a0": "clutter",
}
_KNOWN = {name: colour for colour, names in _NAMES.items() for name in names.split(", ")}
# After the first six, each is the colour that looks least like any before it.
_OTHERS = """
    #ffb000 #ff5c8a #4ade80 #c084fc #38bdf8 #f4f48a #227722 #0044ff #9900bb #aa4400 #ffccff #5577aa
    #999966 #ff00ee #66ffff #22aa00 #cc0077 #8855ff #99ff00 #ee7722 #ddaaaa #aa6688 #ee0011 #0088ff
    #009988 #88ccbb #ff99ff #aabb00 #bb00ff #887700 #bb55cc #9999cc #5555cc #88ffaa #bbbbff #6600ff
    #ffcc99 #33bb88 #ccdd33 #ff11aa #007777 #ff66dd #775588 #22cc00 #2299cc #dd88bb #bb7755 #cc9900
    #bb0033 #ccffdd #11ee00 #99ddff #8877dd #ccbb77 #ff9966 #eeff00 #66aaaa #cc00bb #00eecc #994455
    #8855bb #aa3399 #bbdd99 #7799ff #dd55ff #669944 #ff0066 #cc4455 #dd55aa #7733cc #4466ff #cc5500
    #00ddff #ff5544 #996644 #0066bb #dd8877 #bb77bb #ff8899 #00ff88 #88dd22 #eeaadd #66bb44 #aa8800
    #668866 #99cc77 #bb8899 #00ccbb #ffbbbb #ffdd22 #8877aa #aa66ff #9900ee #dd6677 #99bbdd #5577dd
    #99eecc #228855 #dd00ff #ffeebb #338899 #99aa44 #bbff77 #776633 #448800 #99aaff #9944dd #eecc66
    #ff77bb #dd44cc #00aa66 #556688 #dd77dd #cc99ee #cc2200 #cc4488 #6644ee #995599 #88ee77 #bbeeff
    #88bb88 #00bbcc #aa4477 #cc7700 #6688cc #dd0055 #ff55ff #ff7766 #dd6644 #77ddaa #77ccff #6666bb
    #cc9966 #00aaff #1155dd #dd1199 #bb33dd #ee9922 #aa88dd #00cc77 #ddbb00 #885544 #66aadd #669988
    #886688 #557755 #ee77ff #aa44ff #55ccdd #9988ff #117799 #7777ff #ee4488 #bbaadd #aa5555 #ccee88
    #009944 #ee4400 #bb99bb #aaaa77 #bb6666 #bbcc44 #888844 #aa2277 #77aa77 #884499 #77dddd #ee4455
    #00ffbb #007755 #00dd55 #88cc44 #44ff44 #cc9999 #aa66bb #aa33bb #0088bb #bbee00 #7799bb #77bbbb
    #ffdd88 #4499aa #cc6699 #7755dd #667700 #22aa99 #aa6600 #ee99bb #ddaaff #eebb99 #6688aa #44eeff
    #778800 #1177cc #ee00cc #ccccff #ee7799 #ff44cc #ddddaa #8833ff #ff55aa #6688ee #ff88dd #eebbff
    #2288dd #4444ee #bb44aa #ddee44 #55cc99 #bbffbb #44ffdd
""".split()  # noqa: SIM905


def class_colour(name: str) -> str:
    """The class's colour, as "#rrggbb". Letter case, spaces, `_` and `-` make no difference."""
    words = " ".join(re.sub(r"[_-]", " ", name.casefold()).split())
    if words in _KNOWN:
        return _KNOWN[words]
    # Names that differ only in a last number take colours in a row, so that they never clash.
    numbered = re.search(r"\d{1,9}$", words)
    stem, number = (words[: numbered.start()].strip(), int(numbered[0])) if numbered else (words, 0)
    start = 0 if stem in ("", "class") else zlib.crc32(stem.encode(errors="replace"))
    return _OTHERS[(start + number) % len(_OTHERS)]
