from slurmfun._core.causes import CAUSES
from slurmfun._format.events import Cause


def test_the_table_has_every_cause():
    assert set(CAUSES) == set(Cause)
