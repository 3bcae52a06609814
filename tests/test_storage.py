import numpy as np
import pytest

from sensegym import SenseGymError
from sensegym.storage import read_archive, write_archive

CONTENT = {
    "weights": np.arange(6000.0).reshape(3, -1) % 7,
    "shape": (2, [np.float32(0.5), None]),
    "name": "é",
}


def damaged(whole):
    for index, byte in enumerate(whole):
        yield whole[:index]
        for flip in (0x01, 0x08, 0x40, 0xFF):
            yield whole[:index] + bytes([byte ^ flip]) + whole[index + 1 :]


def test_every_truncation_and_flipped_byte_gives_one_line_or_the_same_content(tmp_path):
    path, refusals = tmp_path / "file.npz", set()
    write_archive(path, "test", 1, CONTENT)
    np.testing.assert_equal(read_archive(path, "test", 1), CONTENT)
    for data in damaged(path.read_bytes()):
        path.unlink()  # Quicker than overwriting, which waits for the disk.
        path.write_bytes(data)
        try:
            np.testing.assert_equal(read_archive(path, "test", 1), CONTENT)
        except SenseGymError as error:
            refusals.add(str(error))
    assert refusals == {f"{path} is damaged, or is not a test file"}


@pytest.mark.parametrize("header", ["[]", '{"format": "test", "version": "new", "content": {}}', 3, None])
def test_another_programs_archive_is_refused(header, tmp_path):
    np.savez(tmp_path / "other.npz", header=header)
    with pytest.raises(SenseGymError, match="is not a test file"):
        read_archive(tmp_path / "other.npz", "test", 1)
