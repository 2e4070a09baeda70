"""Names for the numbers of point labels."""

from collections.abc import Iterable
from typing import Any

from mmsparse.autoconfig.survey import Survey
from mmsparse.io.class_lists import ASPRS, read_class_list


def uses_asprs(survey: Survey) -> bool:
    is_las = all(cloud.frame.cloud.suffix.lower() in (".las", ".laz") for cloud in survey.clouds)
    by_field = survey.reader.encoding.label_field == "classification"
    return is_las and by_field and not survey.layout.class_lists


def name_values(survey: Survey, values: Iterable[Any]) -> dict[Any, str]:
    lists = survey.layout.class_lists
    known = read_class_list(lists[0]) if lists else ASPRS if uses_asprs(survey) else {}
    return {v: v if isinstance(v, str) else known.get(v, f"class {v}") for v in values}
