import pytest

from pinfold.protocols.endings import Ending, Exit


@pytest.mark.parametrize("ending", Ending)
def test_an_ending_with_no_detail_is_described_in_one_sentence(ending):
    text = Exit(ending, exit_code=1, signal=9).describe("The build")
    assert text.startswith("The build ")
    assert text.count(".") == 1


@pytest.mark.parametrize("ending", Ending)
@pytest.mark.parametrize(
    ("detail", "described"),
    [
        ("It made {many} files.", "The build made {many} files."),
        ("Its layers were deleted.", "Its layers were deleted."),
    ],
)
def test_a_detail_takes_the_place_of_that_sentence(ending, detail, described):
    assert Exit(ending, detail=detail).describe("The build") == described
