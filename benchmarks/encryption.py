"""What a key costs: Stretto on one server, without STRETTO_ENCRYPTION_KEY and with it."""

import base64
import os
from collections.abc import Sequence

from compare import side_by_side
from lab import Lab


def encryption_cost(lab: Lab, workloads: Sequence[str], rounds: int | None) -> None:
    key = {"STRETTO_ENCRYPTION_KEY": base64.b64encode(os.urandom(32)).decode()}
    side_by_side(
        lab, "The cost of encryption", {"No key": {}, "With a key": key}, workloads, rounds
    )
