"""Questions from habitat-lab's EQA episodes, and their frames from its tar archives."""

import gzip
import logging
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import hogwild
from hogwild.readers.text import read_json
from hogwild.workloads.eqa.build import Question, tokenise
from hogwild.workloads.eqa.files import SPLITS

logger = logging.getLogger(__name__)

_MEMBER = re.compile(r"(?:^|/)(\d{4,})\.(\d{3,})\.jpg$")


class Habitat:
    """A frame is named `<split>.tar:EEEE.FFF.jpg`. EEEE is the place of its episode in order of id, and
    FFF counts back from the end of the path."""

    def __init__(self, episodes: Path, tars: Path | None, num_frames: int | None) -> None:
        self._tars = tars
        self._path_lengths: dict[str, list[int]] = {}
        self.questions: list[Question] = []
        self.answers: list[str] = []
        for split in SPLITS:
            places = [episodes / part / f"{split}.json{end}" for part in (split, "") for end in (".gz", "")]
            path = next((path for path in places if path.is_file()), None)
            if path is None and split == "train":
                raise hogwild.InputError(
                    f"{places[0]} is missing. Give the folder that holds train/ and val/."
                )
            if path and tars and not (tar := tars / f"{split}.tar").is_file():
                if split != "test":  # habitat-lab renders no frames for it.
                    raise hogwild.InputError(f"{tar} is missing. Give habitat-lab's frame_dataset folder.")
                logger.warning("There is no %s, so the test split is left out.", tar)
            elif path:
                try:
                    self._add(split, path, read_json(path), num_frames)
                except hogwild.InputError:
                    raise
                except (KeyError, TypeError, ValueError, AttributeError) as error:
                    raise hogwild.InputError(
                        f"{path} is not a file of habitat-lab's EQA episodes ({error!r}). Download it again."
                    ) from None

    def _add(self, split: str, path: Path, content: Any, num_frames: int | None) -> None:
        # habitat-lab labels an answer by its place in this order. The episodes' answer_token is not used.
        listed = [
            answer.replace(" ", "_") for answer in sorted({"<unk>", *content["answer_vocab"]["word_list"]})
        ]
        self.answers += [answer for answer in dict.fromkeys(listed) if answer not in self.answers]
        lengths = self._path_lengths[split] = []
        for place, episode in enumerate(sorted(content["episodes"], key=lambda e: int(e["episode_id"]))):
            idx, text = int(episode["episode_id"]), episode["question"]["question_text"]
            answer = episode["question"]["answer_text"].replace(" ", "_")
            lengths.append(len((episode.get("shortest_paths") or [[]])[0]))
            if not tokenise(text) or (self._tars and not lengths[-1]):
                raise hogwild.InputError(f"{path}: episode {idx} has no question or no path. Remove it.")
            if answer not in self.answers:  # habitat-lab would make it <unk>, and then count <unk> as right.
                self.answers.append(answer)
            count = min(lengths[-1], num_frames or lengths[-1])
            frames = [_frame_name(split, place, back) for back in reversed(range(count))]
            scene = PurePosixPath(episode["scene_id"]).stem
            self.questions.append(Question(split, scene, idx, frames, text, answer))
        if not lengths:
            raise hogwild.InputError(f"{path} has no episodes. Download it again.")

    def images(self) -> Iterator[tuple[str, bytes]]:
        """The questions' frames. The archives are gzipped, whatever their names say, so each is one pass."""
        assert self._tars is not None
        wanted = {frame for question in self.questions for frame in question.frames}
        for split, lengths in self._path_lengths.items():
            path = self._tars / f"{split}.tar"
            try:
                with tarfile.open(path) as archive:
                    for member in archive:
                        if not (member.isfile() and (match := _MEMBER.search(member.name))):
                            continue
                        place, back = map(int, match.groups())
                        if place >= len(lengths) or back >= lengths[place]:
                            raise hogwild.InputError(
                                f"{path} has {member.name}, which is on no path of the {split} episodes. "
                                "Give the episodes that it was rendered from."
                            )
                        if (name := _frame_name(split, place, back)) in wanted:
                            yield name, archive.extractfile(member).read()  # type: ignore[union-attr]
            except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise hogwild.InputError(
                    f"{path} is damaged or cut short ({error}). Copy it again."
                ) from None


def _frame_name(split: str, place: int, back: int) -> str:
    return f"{split}.tar:{place:04d}.{back:03d}.jpg"
