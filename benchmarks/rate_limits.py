"""Times 1,000 rows, 200 at a time, against a model that takes 20 requests a second."""

import argparse

from batch import Stretto
from lab import Lab

from stretto.testing import Models, Say

ROWS, SLOTS, PER_SECOND, LATENCY = 1000, 200, 20, 0.2


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/rate_limits.py", description=__doc__)
    parser.add_argument("--burst", type=float, default=1, help="seconds' worth that fits a burst")
    parser.add_argument("--no-retry-after", action="store_true", help="leave that header out")
    given = parser.parse_args()
    with Lab() as lab, Models() as models:
        models.on("*", lambda request: Say(f"done: {request.prompt}", delay=LATENCY))
        header = not given.no_retry_after
        models.limit(requests_per_second=PER_SECOND, burst=given.burst, retry_after=header)
        lab.env |= models.env
        entrant = Stretto(lab, SLOTS)
        seconds, printed = lab.timed(entrant.command(ROWS)[:-2])  # with its own worker
        least = ROWS / PER_SECOND - given.burst + LATENCY
        refused, sent = len(models.refused), len(models.refused) + len(models.requests)
        print(
            f"{entrant.answered(printed):,} of {ROWS:,} rows in {seconds:.1f} s, which is "
            f"{seconds / least:.2f}x the least possible. {refused / sent:.1%} of requests refused."
        )


if __name__ == "__main__":
    main()
