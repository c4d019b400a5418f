"""What the property tests share: seeded settings, and files with damage."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# Every example writes over the same scratch file, and none may fail for a loaded machine.
seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)


@st.composite
def damaged(draw, content):
    """The bytes cut short, or with one of them changed."""
    place = draw(st.integers(0, len(content) - 1))
    changed = bytes([content[place] ^ draw(st.integers(1, 255))]) + content[place + 1 :]
    return content[:place] + draw(st.sampled_from([changed, b""]))
