"""`zeroband evict`"""

import argparse

from zeroband_ext._config import values
from zeroband_ext._config.log import printable
from zeroband_ext.cli import orders
from zeroband_ext.cli.survey import Json, Surveyor


def main(arguments: argparse.Namespace) -> int:
    try:
        name = values.name(arguments.name.strip())
    except ValueError as error:
        raise ValueError(f"NAME is {arguments.name[:200]!r}; it accepts {error}") from None
    if not name:
        raise ValueError("NAME is empty; `zeroband status` lists the islands")
    surveyor = Surveyor(arguments.address)
    before = surveyor.request()  # A wrong address or token is named at once.
    standing = "withdrawn" if arguments.undo else "in_force"
    order = orders.new_order("evict", island=name, standing=standing)
    orders.give(surveyor, order)
    if arguments.undo:
        print(f"{name} may join the run again")
        return 0

    def is_gone(raw: Json) -> bool:
        return all(each["view"]["name"] != name for each in raw["islands"])

    raw = orders.wait_for(surveyor, f"{name} to leave", is_gone, order)
    print(f"{name} is out of the run from round {raw['state']['round'] + 1}, until --undo")
    reachable = [each["view"]["addresses"][0] for each in raw["islands"] if each["view"]["accepts"]]
    if reachable and before["coordinator"] == name:
        print(printable(f"it was the coordinator; give later commands the address {reachable[0]}"))
    return 0
