"""Reads the code blocks of the manual, so that tests can run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_code_blocks(page_name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page_name).read_text(), re.DOTALL)
