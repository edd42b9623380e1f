"""Tensor decompositions, written once for NumPy, PyTorch and CuPy."""

from nmode.algebra import *
from nmode.analysis import *
from nmode.boolean import *
from nmode.cp import *
from nmode.io import *
from nmode.measures import *
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.models.sparse import *
from nmode.models.tucker import TuckerTensor
from nmode.notices import ConvergenceWarning, DegeneracyWarning
from nmode.tucker import *
from nmode_backends import Backend, asarray, available_backends, register_backend
