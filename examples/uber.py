"""Find patterns in counts of Uber pick-ups in New York, by a Poisson CP model.

The file is a .tns table of week, hour, weekday, latitude bin, longitude bin and count, as Hood and
Schein prepared it (github.com/jhood3/einfact).
"""

import argparse
from pathlib import Path

import numpy as np

import nmode

WEEKDAYS = np.array(["Fri", "Sat", "Sun", "Thu", "Tue", "Wed", "Mon"])  # in that file's order


def main(arguments: list[str] | None = None) -> nmode.CPTensor:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rank", type=int, default=10)
    options = parser.parse_args(arguments)
    model = nmode.gcp(nmode.read_tensor(options.path), options.rank, "poisson")

    # Under the Poisson loss a component is a number of trips, with a distribution along each mode.
    sums = [factor.sum(axis=0) for factor in model.factors]
    trips = model.weights * np.prod(sums, axis=0)
    _, hours, days, north, east = (f / s for f, s in zip(model.factors, sums, strict=True))
    print(f"deviance {model.info.deviance:,.0f}\n\n    trips  peak hour  top two days   peak cell")
    for r in np.argsort(-trips):
        top = np.argsort(-days[:, r])[:2]
        print(
            f"{trips[r]:9,.0f}  {hours[:, r].argmax():6}:00  {' '.join(WEEKDAYS[top])} "
            f"{days[top, r].sum():4.0%}   {north[:, r].argmax()}, {east[:, r].argmax()}"
        )
    return model


if __name__ == "__main__":
    main()
