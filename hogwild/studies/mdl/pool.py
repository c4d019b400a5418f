"""Running a study: its trainings side by side on the workers, and then its results."""

import logging

log = logging.getLogger(__name__)
