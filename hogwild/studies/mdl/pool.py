"""Running a study: its trainings side by side on the workers, and then its results."""

import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import hogwild
from hogwild.errors import RunFailed
from hogwild.runs.files import write_atomically, write_json
from hogwild.studies.mdl.chart import chart
from hogwild.studies.mdl.folder import FORMAT, Folder
from hogwild.studies.mdl.results import summarise
from hogwild.studies.mdl.study import Study, load_study
from hogwild.studies.mdl.training import Interrupted, train_and_score

log = logging.getLogger(__name__)
