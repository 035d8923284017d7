"""The kernels' constants, read from the header that declares and explains them."""

import re
from pathlib import Path

HEADER = Path(__file__).parents[1] / "native" / "constants.h"
DECLARED = {name: int(number) for name, number in re.findall(r"constexpr int (\w+) = (\d+);", HEADER.read_text())}

PAGE_TOKENS, GROUP = DECLARED["kPageTokens"], DECLARED["kGroup"]
