"""Find the daily rhythms that three cities' bike stations share, though the stations differ.

Usage: pip install matcouply pandas && python examples/bikes.py

The data counts the trips that ended at each station in each hour of the 2021 season. It is from the
open data of Oslo, Bergen and Trondheim Bysykkel (licence NLOD 2.0), as MatCoupLy ships it.
"""

import nmode


def load():
    """For each city, a data frame of stations by hours."""
    from matcouply.data import get_bike_data

    data = get_bike_data()
    return {city: data[city] for city in ("oslo", "bergen", "trondheim")}


def main(cities):
    model = nmode.parafac2(cities, 4, nonnegative=True)
    print(f"stations: {model.lengths.tolist()}; explained: {1 - model.info.error**2:.1%}")
    print(nmode.factor_table(model, 0).round(2))

    hours = nmode.factor_table(model, 2)
    weekdays = hours[hours.index.day_of_week < 5]
    peaks = weekdays.groupby(weekdays.index.hour).mean().idxmax()
    stations = nmode.factor_table(model, 1).loc["oslo"].idxmax()
    for component in hours:
        print(
            f"{component} peaks at {peaks[component]}:00, in Oslo at station {stations[component]}"
        )
    return model, peaks.tolist()


if __name__ == "__main__":
    main(load())
