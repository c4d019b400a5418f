"""A folder or a zip archive, in which a table names images."""

import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from hogwild.errors import InputError, format_bytes
from hogwild.readers.images import is_litter

MAX_MEMBER_BYTES = 1 << 30
_NAME_IS_UTF8 = 0x800


class ImageSource:
    """Names match with either kind of slash, and whether or not accents are stored apart, as macOS does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, zipfile.ZipInfo] | None = None
        self._top = ""
        if path.is_dir():
            return
        try:
            with zipfile.ZipFile(path) as archive:
                members = {
                    _member_path(member): member for member in archive.infolist() if not member.is_dir()
                }
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
            raise InputError(f"{path} is not a folder or a whole zip archive. Check it.") from None
        self._members = {
            str(name): member for name, member in members.items() if not any(map(is_litter, name.parts))
        }
        if len(tops := {name.partition("/")[0] for name in self._members}) == 1:
            self._top = tops.pop() + "/"  # Zipping a folder puts its name in front.

    def find(self, name: str) -> str | None:
        """The one spelling of the image that a table calls by this name."""
        written = str(PurePosixPath(name.strip().replace("\\", "/")))
        composed, apart = unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written)
        if self._members is not None:
            return next((each for each in (composed, self._top + composed) if each in self._members), None)
        return next((each for each in (written, composed, apart) if os.path.isfile(self.path / each)), None)

    def read(self, names: Iterable[Any]) -> Iterator[tuple[str, Path | bytes]]:
        """Each image, by the name that `find` gave."""
        if self._members is None:
            yield from ((name, self.path / name) for name in names)
            return
        with zipfile.ZipFile(self.path) as archive:
            for name in names:
                member = self._members[name]
                if member.file_size > MAX_MEMBER_BYTES:
                    raise InputError(
                        f"{name} in {self.path} unpacks to {format_bytes(member.file_size)}, and an image "
                        f"may have {format_bytes(MAX_MEMBER_BYTES)}. Make it smaller."
                    )
                try:
                    content = archive.read(member)
                except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
                    raise InputError(
                        f"Cannot unpack {name} from {self.path}: {error}. Unpack it, and give the folder."
                    ) from None
                yield name, content


def _member_path(member: zipfile.ZipInfo) -> PurePosixPath:
    name = member.filename
    if not member.flag_bits & _NAME_IS_UTF8:  # macOS writes UTF-8 names without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(unicodedata.normalize("NFC", name.replace("\\", "/")))
