"""Counts a GPU's launches and the bytes of maps that they move, beside eager's. It needs no card.

python -m bench.traffic [FILTER...] [--json FILE]
"""

import typer

from agrikern.cli.output import Filters, JsonPath, print_table, write_json
from agrikern.testing.catalog import select
from tests.offline.test_traffic import traffic


def main(filters: Filters = None, json: JsonPath = None):
    results = [
        {"case": case.name, "mode": mode, **traffic(case, mode)}
        for case in select(
            filters or ("layer/*p4", "layer/*sppf", "layer/bot3", "model/"), timed=True
        )
        for mode in ("inference", "training")
    ]
    print_table(list(results[0]), [list(map(str, row.values())) for row in results], left=2)
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
