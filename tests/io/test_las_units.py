"""The units that a LAS file's coordinate system states."""

import struct

import pyproj
import pytest
from las_files import las_bytes, random_points, record

from mmsparse.io import read_points

FOOT, US_FOOT = 0.3048, 1200 / 3937


def wkt(code, version="WKT1_GDAL", length="H"):
    text = pyproj.CRS(code).to_wkt(version)
    return record(b"LASF_Projection", 2112, text.encode() + b"\0", length)


def geo_keys(*entries):
    """Of (key, value), or of (key, the record that holds its value, the index there)."""
    rows = [(key, *(place or [0]), 1, value) for key, *place, value in entries]
    data = b"".join(struct.pack("<4H", *row) for row in [(1, 1, 0, len(rows)), *rows])
    return record(b"LASF_Projection", 34735, data)


def units_of(folder, records, extended=(), wkt_bit=False):
    data = bytearray(las_bytes(random_points(1), 1, 4, records, extended))
    data[6] |= 0x10 * wkt_bit
    (folder / "a.las").write_bytes(data)
    return read_points(folder / "a.las").units


@pytest.mark.parametrize(
    ("records", "units"),
    [
        ([], None),
        ([wkt("EPSG:2154")], (1, 1)),
        ([wkt("EPSG:2992")], (FOOT, FOOT)),
        ([wkt("EPSG:2903", "WKT1_ESRI")], (US_FOOT, US_FOOT)),
        ([wkt("EPSG:2991+6360")], (1, US_FOOT)),
        ([wkt("EPSG:2992+5703", "WKT2_2019")], (FOOT, 1)),
        ([wkt("EPSG:4326")], None),
        ([wkt("EPSG:4326+5703")], None),
        ([wkt("EPSG:4978")], None),
        ([record(b"LASF_Projection", 2112, b'LOCAL_CS["site",UNIT["foot",0.3048]]')], (FOOT, FOOT)),
        ([record(b"LASF_Projection", 2112, b'LOCAL_CS["unnamed",UNIT["unknown",1]]')], None),
        ([record(b"LASF_Projection", 2112, b"''")], None),
        ([geo_keys((3072, 2992))], (FOOT, FOOT)),
        ([geo_keys((3072, 32104), (3076, 9003))], (US_FOOT, US_FOOT)),
        ([geo_keys((3072, 26917), (4096, 5703), (4099, 9002))], (1, FOOT)),
        ([geo_keys((3072, 26917), (4096, 6360))], (1, US_FOOT)),
        ([geo_keys((1024, 2), (2048, 4326), (3076, 9001), (4099, 9001))], None),
        (
            [
                geo_keys((3072, 32767), (3076, 32767), (3077, 34736, 1)),
                record(b"LASF_Projection", 34736, struct.pack("<2d", 7, 0.5)),
            ],
            (0.5, 0.5),
        ),
        ([wkt("EPSG:2154"), geo_keys((4099, 9002))], (1, FOOT)),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_units_come_from_wkt_and_from_geotiff_keys(tmp_path, records, units):
    assert units_of(tmp_path, records) == pytest.approx(units)


def test_the_header_says_which_form_counts(tmp_path):
    both = [geo_keys((3072, 2154))], [wkt("EPSG:2992", length="Q")]
    assert units_of(tmp_path, *both) == (1, 1)
    assert units_of(tmp_path, *both, wkt_bit=True) == (FOOT, FOOT)


def test_a_system_that_cannot_be_read_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="a.las: its coordinate system cannot be read"):
        assert units_of(tmp_path, [record(b"LASF_Projection", 2112, b'PROJCS["cut')]) is None


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("airborne/laspy_autzen_trim.laz", (FOOT, FOOT)),
        ("airborne/laspy_file_with_both_wkt_and_geotiff_vlrs.las", (US_FOOT, US_FOOT)),
        ("airborne/lidr_Topography.laz", (1, 1)),
        ("airborne/pdal_warsaw_small.las", None),
        ("formats/laspy_test1_4.las", (US_FOOT, US_FOOT)),
        ("formats/pdal_autzen-bmx-2010.las", (1, US_FOOT)),
        ("formats/pdal_epsg_4326.las", None),
    ],
)
def test_units_of_real_files(shared, name, units):
    assert read_points(shared(f"data/{name}")).units == pytest.approx(units)
