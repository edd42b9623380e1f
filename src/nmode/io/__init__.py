"""Files and data frames."""

from nmode.io import checkpoints
from nmode.io.archive import load, save
from nmode.io.factor_tables import factor_table
from nmode.io.read import read_tensor
from nmode.io.tables import from_table
from nmode.io.write import write_tensor

__all__ = ["factor_table", "from_table", "load", "read_tensor", "save", "write_tensor"]

checkpoints.register()
