"""Made-up data for the examples. The same arguments always give the same data."""

import csv
import random
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

SERVICES = ["auth", "billing", "cart", "email", "images", "orders", "search", "shipping"]
EVERYDAY_ERRORS = ["client hung up", "bad request body", "upstream timeout", "rate limit hit"]
OUTAGE_ERRORS = ["db pool exhausted", "certificate expired", "disk full"]


class Logs(NamedTuple):
    text: str
    service: str  # the one that starts failing
    first_line: int  # of its failures, counting from 1


def generate_logs(lines: int = 20_000, seed: int = 0) -> Logs:
    """About 40 bytes a line, so 250,000 lines make 10 MB.

    Two services are there to mislead: one has errors all day, and one has a burst of them and recovers.
    """
    rng = random.Random(seed)
    failing, noisy, bursting = rng.sample(SERVICES, 3)
    first_line = int(lines * rng.uniform(0.55, 0.85))
    burst = range(int(lines * 0.20), int(lines * 0.22))
    outage = rng.choice(OUTAGE_ERRORS)
    written = []
    for number in range(1, lines + 1):
        service = failing if number == first_line else rng.choice(SERVICES)
        if service == failing:
            error_rate = 0 if number < first_line else 1 if number == first_line else 0.8
        else:
            error_rate = 0.6 if service == bursting and number in burst else 0.2 if service == noisy else 0.01
        if rng.random() < error_rate:
            level, message = "ERROR", outage if service == failing else rng.choice(EVERYDAY_ERRORS)
        elif rng.random() < 0.03:
            level, message = "WARN", f"slow {rng.randint(900, 4000)}ms"
        else:
            level, message = "INFO", f"200 {rng.randint(4, 400)}ms"
        time = datetime(2025, 1, 1, 9) + timedelta(hours=8) * number / lines
        written.append(f"{time:%H:%M:%S} {level} service={service} {message}\n")
    return Logs("".join(written), failing, first_line)


INCIDENTS = {
    "INC-101": "Checkout returned 500s from the 14:05 release until we rolled back.",
    "INC-102": "A ticket sale tripled traffic and the connection pool was exhausted.",
    "INC-103": "Card payments failed while the payment provider had an outage of its own.",
    "INC-104": "A feature flag hid the sign-in button on phones. The flag was reverted.",
    "INC-105": "Nothing had been deployed. The queue's disk filled up and writes ran out of room.",
    "INC-106": "A schema migration dropped an index, and order pages took a minute to load.",
    "INC-107": "Sign-in codes were late because our SMS supplier lost a third-party carrier.",
    "INC-108": "We blamed the DNS provider, but our config push had a typo. Reverted at 03:10.",
    "INC-109": "Images vanished when the external CDN lost a site, as its status page confirmed.",
    "INC-110": "Month-end reports ran out of memory as traffic peaked. We added workers.",
    "INC-111": "The new release rounded tax the wrong way, and was rolled back in an hour.",
    "INC-112": "Search saturated every CPU during a traffic spike from a television advert.",
}


def write_sales(folder: Path) -> None:
    """A year of daily revenue, one CSV file a quarter. Asia starts last and grows fastest."""
    folder.chmod(0o755)  # A temporary folder is private, and a container reads a mount as another user.
    rng = random.Random(0)
    trends = {"Americas": (1500, 0.4), "Asia": (600, 3.2), "Europe": (1200, -0.6)}
    days = [date(2025, 1, 1) + timedelta(days=number) for number in range(365)]
    for quarter in range(4):
        with (folder / f"sales-q{quarter + 1}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                [("date", "region", "revenue")]
                + [
                    (day, region, f"{(start + growth * number) * rng.uniform(0.7, 1.3):.2f}")
                    for number, day in enumerate(days)
                    for region, (start, growth) in trends.items()
                    if (day.month - 1) // 3 == quarter
                ]
            )
