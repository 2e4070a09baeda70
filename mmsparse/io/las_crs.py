"""What a LAS or LAZ file states of its coordinate system, as WKT or as GeoTIFF keys."""

import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mmsparse.io.las_layout import Layout

_OWNER = b"LASF_Projection"
_WKT, _GEO_KEYS, _GEO_DOUBLES = 2112, 34735, 34736  # records
_ENCODING_AT, _WKT_BIT = 6, 0x10  # in the header
_LONGEST_RECORD = 1 << 20
# GeoTIFF keys, and values of theirs.
_MODEL, _PROJECTED_CRS, _XY_UNIT, _XY_UNIT_SIZE = 1024, 3072, 3076, 3077
_VERTICAL_CRS, _Z_UNIT = 4096, 4099
_GEOGRAPHIC, _GEOCENTRIC, _USER_DEFINED = 2, 3, 32767


@dataclass(frozen=True)
class Crs:
    """Each part is None where the file does not state it."""

    plane: str | None = None  # the projection, as "EPSG:2154" or else by its name
    xy_unit: float | None = None  # in metres, as is the next
    z_unit: float | None = None

    @property
    def units(self) -> tuple[float, float] | None:
        """Rounded, since programs write the US survey foot to differing digits."""
        if not self.xy_unit:
            return None
        return round(self.xy_unit, 12), round(self.z_unit or self.xy_unit, 12)


def read_crs(layout: Layout) -> Crs:
    """The header says which form counts. The other fills in what that one leaves out."""
    with open(layout.path, "rb") as file:
        data = {
            record.key[1]: record.data(file)
            for record in layout.records + layout.extended_records
            if record.key[0] == _OWNER and record.end - record.start < _LONGEST_RECORD
        }
    text = data.get(_WKT, b"").partition(b"\0")[0].decode(errors="replace")
    wkt = _of_text(text) if "[" in text else Crs()  # some programs write '' for none
    keys = _of_geo_keys(data.get(_GEO_KEYS, b""), data.get(_GEO_DOUBLES, b""))
    if wkt is None and not keys.units:
        warnings.warn(
            f"{layout.path}: its coordinate system cannot be read, so its unit is unknown",
            stacklevel=2,
        )
    wkt = wkt or Crs()
    first, second = (wkt, keys) if layout.header[_ENCODING_AT] & _WKT_BIT else (keys, wkt)
    return Crs(
        first.plane or second.plane, first.xy_unit or second.xy_unit, first.z_unit or second.z_unit
    )


@lru_cache(maxsize=64)
def _of_text(text: str) -> Crs | None:
    """Of WKT or of "EPSG:N". None if PROJ does not understand it."""
    import pyproj

    try:
        crs = pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        return None
    axes = crs.axis_info
    z_unit = next((axis.unit_conversion_factor for axis in axes if axis.direction == "up"), None)
    # Programs write a local system of an "unknown" unit where they mean none.
    is_local = crs.is_engineering and axes and axes[0].unit_name.lower() != "unknown"
    if not (crs.is_projected or is_local):
        return Crs(z_unit=z_unit)
    plane = crs.sub_crs_list[0] if crs.is_compound else crs
    plane = (plane.source_crs or plane) if plane.is_bound else plane
    code = plane.to_epsg()
    return Crs(f"EPSG:{code}" if code else plane.name, axes[0].unit_conversion_factor, z_unit)


def _of_geo_keys(directory: bytes, doubles: bytes) -> Crs:
    """A unit's own key overrides that of the system, which often has the code for metres."""
    entries = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8)
    keys = {key: value for key, place, _, value in entries if place == 0}
    if keys.get(_MODEL) in (_GEOGRAPHIC, _GEOCENTRIC) and _PROJECTED_CRS not in keys:
        return Crs()
    plane, vertical = (_of_code(keys.get(key)) for key in (_PROJECTED_CRS, _VERTICAL_CRS))
    own_size = (
        float(numbers[index])
        for key, place, _, index in entries
        if (key, place) == (_XY_UNIT_SIZE, _GEO_DOUBLES) and index < len(numbers)
    )
    xy_unit = _unit(keys.get(_XY_UNIT)) or next((s for s in own_size if 0 < s < np.inf), None)
    return Crs(plane.plane, xy_unit or plane.xy_unit, _unit(keys.get(_Z_UNIT)) or vertical.z_unit)


def _of_code(code: int | None) -> Crs:
    return (_of_text(f"EPSG:{code}") if code and code != _USER_DEFINED else None) or Crs()


@lru_cache(maxsize=64)
def _unit(code: int | None) -> float | None:
    """Metres in the EPSG unit of length with this code."""
    if code is None:
        return None
    import pyproj

    units = pyproj.database.get_units_map("EPSG", "linear").values()
    return next((unit.conv_factor for unit in units if unit.code == str(code)), None)
