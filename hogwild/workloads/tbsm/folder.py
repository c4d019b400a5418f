"""The folder that `hogwild prepare tbsm` writes."""

import hashlib
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hogwild
from hogwild.readers.text import read_json
from hogwild.workloads.tbsm.samples import write_samples
from hogwild.workloads.tbsm.sampling import Prepared, Recipe

FORMAT = 1
MANIFEST = "tbsm.json"
NAMES = "names.json"


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise hogwild.InputError(f"{folder} is there already. Name a new or empty folder.")


def write_folder(folder: Path, prepared: Prepared, recipe: Recipe) -> None:
    """The folder appears whole or not at all."""
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    owners = [names[:rows] for names, rows in zip(prepared.names.values(), prepared.rows, strict=True)]
    manifest = {
        "format": FORMAT,
        "rows": prepared.rows,
        "numbering": hashlib.sha256(json.dumps(owners).encode()).hexdigest(),
        "samples": {name: len(samples) for name, samples in prepared.splits.items()},
        "starts": prepared.starts,
        "recipe": asdict(recipe),
    }
    try:
        partial.mkdir(parents=True)
        for name, samples in prepared.splits.items():
            write_samples(partial / f"{name}.npz", samples)
        (partial / NAMES).write_text(json.dumps({"format": FORMAT} | prepared.names))
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    except OSError as error:
        raise hogwild.InputError(f"Cannot write {folder}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def numbering(data: Path) -> str | None:
    """A digest of who owns each row of the tables, if this is a prepared folder or a file in one."""
    folder = data if data.is_dir() else data.parent
    return str(read_entries(folder, MANIFEST, "numbering")[0]) if (folder / MANIFEST).exists() else None


def read_entries(folder: Path, file: str, *keys: str) -> list[Any]:
    """Entries of MANIFEST or NAMES."""
    content = read_json(folder / file)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise hogwild.InputError(f"{folder / file} was not written by hogwild. Prepare the data again.")
    if content["format"] > FORMAT:
        raise hogwild.InputError(
            f"{folder / file} has format {content['format']}, and this version of hogwild reads up to "
            f"{FORMAT}. Upgrade it."
        )
    if missing := [key for key in keys if key not in content]:
        raise hogwild.InputError(f"{folder / file} lacks {missing[0]!r}. Prepare the data again.")
    return [content[key] for key in keys]
