import csv
from pathlib import Path
from typing import Literal

from bot.tools import ToolError


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> dict[str, object]:
    """Today's temperature and sky in a city, given by its English name."""
    with Path(__file__).with_name("weather.csv").open(encoding="utf-8-sig", newline="") as file:
        table = {row["city"]: row for row in csv.DictReader(file)}
    if not (row := table.get(city.strip().title())):
        raise ToolError(f"There is no report for {city}, only for {', '.join(table)}.")
    celsius = float(row["celsius"])
    degrees = celsius if unit == "celsius" else celsius * 9 / 5 + 32
    return {"city": row["city"], unit: round(degrees), "sky": row["sky"]}
