import pytest

from moe_plugin.files import staged


def test_staged_files_and_folders_appear_only_when_the_block_ends(tmp_path):
    with staged(tmp_path / "file", tmp_path / "folder") as (file, folder):
        file.write_text("one")
        folder.mkdir()
        (folder / "inner").write_text("two")
        assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]
    assert (tmp_path / "folder" / "inner").read_text() == "two"


def test_nothing_is_renamed_if_a_path_that_must_be_free_was_taken_meanwhile(tmp_path):
    paths = tmp_path / "first", tmp_path / "second"

    def write():
        with staged(*paths, overwrite=False) as drafts:
            for path in (*drafts, paths[1]):
                path.write_text(path.parent.name)

    with pytest.raises(FileExistsError, match="second"):
        write()
    assert [*tmp_path.iterdir()] == [paths[1]]
    assert paths[1].read_text() == tmp_path.name
