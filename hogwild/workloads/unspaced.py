"""Scripts that have no spaces between words, in which each character counts as one."""

import re

UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, kana and Han.
