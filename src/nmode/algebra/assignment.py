"""The best one-to-one pairing of rows and columns."""

import numpy as np


def best_assignment(scores: np.ndarray) -> list[int]:
    """A column of its own for each row, with the greatest total score: the Hungarian method.

    Columns have prices, and every assigned row holds its best column at those prices. Each
    further row is seated along the cheapest chain of moves that ends at a free column.
    """
    rows, columns = scores.shape
    owner, choice, prices = np.full(columns, -1), scores.argmax(axis=1), np.zeros(columns)
    owner[choice] = np.arange(rows)
    for start in np.flatnonzero(owner[choice] != np.arange(rows)):
        loss, mover = prices - scores[start], np.full(columns, start)
        reached = np.zeros(columns, dtype=bool)
        while owner[column := np.argmin(np.where(reached, np.inf, loss))] >= 0:
            reached[column] = True
            costs = prices - scores[owner[column]]
            through = loss[column] + costs - costs[column]
            better = (through < loss) & ~reached
            loss[better], mover[better] = through[better], owner[column]
        prices[reached] += loss[column] - loss[reached]
        while mover[column] != start:
            row = mover[column]
            owner[column], choice[row], column = row, column, choice[row]
        owner[column], choice[start] = start, column
    assignment: list[int] = choice.tolist()
    return assignment
