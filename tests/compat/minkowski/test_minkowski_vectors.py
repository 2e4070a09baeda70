import pytest
from stored_programs import check_program, stored_cases

from mmsparse.compat import minkowski as ME


@pytest.mark.parametrize("case", stored_cases("minkowski"))
def test_stored_case(case, device):
    check_program(ME, case, device)
