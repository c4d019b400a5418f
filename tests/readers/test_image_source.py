import unicodedata
import zipfile

import pytest

from hogwild import InputError
from hogwild.readers import image_source
from hogwild.readers.image_source import ImageSource


def write_zip(path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, "pixels")
    return path


@pytest.mark.parametrize("asked", ["NFC", "NFD"])
@pytest.mark.parametrize("stored", ["NFC", "NFD"])
@pytest.mark.parametrize("kind", ["folder", "zip", "zip from macOS"])
def test_a_name_with_accents_is_found_however_it_is_stored(tmp_path, kind, stored, asked):
    name, path = unicodedata.normalize(stored, "my room/café.png"), tmp_path / "my images"
    if kind == "folder":
        (path / name).parent.mkdir(parents=True)
        (path / name).write_text("pixels")
    elif kind == "zip":
        write_zip(path, [name])
    else:  # Its names are UTF-8 without the flag that says so, which zipfile would always set.
        blank = "x" * len(name.encode())
        write_zip(path, [f"top/{blank}", "top/.DS_Store", f"__MACOSX/top/._{blank}"])
        path.write_bytes(path.read_bytes().replace(blank.encode(), name.encode()))
    source = ImageSource(path)
    found = source.find(unicodedata.normalize(asked, r" .\my room\café.png"))
    ((_, content),) = source.read([found])
    assert (content.read_bytes() if kind == "folder" else content) == b"pixels"
    assert source.find("my room/cafe.png") is None


def test_a_damaged_archive_and_an_outsize_image_are_named(tmp_path, monkeypatch):
    whole = write_zip(tmp_path / "a.zip", ["a.png"]).read_bytes()
    (tmp_path / "a.zip").write_bytes(whole[:-30])
    with pytest.raises(InputError, match=r"a\.zip is not a folder or a whole zip"):
        ImageSource(tmp_path / "a.zip")
    (tmp_path / "a.zip").write_bytes(whole.replace(b"pixels", b"pixies"))
    with pytest.raises(InputError, match=r"Cannot unpack a\.png"):
        list(ImageSource(tmp_path / "a.zip").read(["a.png"]))
    monkeypatch.setattr(image_source, "MAX_MEMBER_BYTES", 5)
    with pytest.raises(InputError, match=r"a\.png in .* unpacks to 6 B"):
        list(ImageSource(tmp_path / "a.zip").read(["a.png"]))
