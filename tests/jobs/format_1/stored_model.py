import os
from pathlib import Path

import numpy as np


def make():
    def run(item):
        number = int(Path(item).read_text() if os.path.exists(item) else item)
        assert number != 2 or "BROKEN" not in os.environ
        return np.array([number, 2 * number])

    return run
