"""The models of TensorLy and pyttb, known by their names so that neither is imported."""

from typing import Any

from nmode.models.base import Model
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor


def own_model(x: Any) -> Any:
    """Return another library's CP or Tucker model as ours, and anything else as it is."""
    if isinstance(x, Model):
        return x
    match type(x).__module__.partition(".")[0], type(x).__name__:
        case "tensorly", "CPTensor":
            return CPTensor(x.weights, x.factors)
        case "tensorly", "TuckerTensor":
            return TuckerTensor(x.core, x.factors)
        case "pyttb", "ktensor":
            return CPTensor(x.weights, x.factor_matrices)
        case "pyttb", "ttensor":
            return TuckerTensor(x.core.double(), x.factor_matrices)
    return x


def with_factors(x: Any) -> Any:
    """`own_model`, but PARAFAC2 and coupled models as a CP model that has their components."""
    return x._as_cp() if hasattr(x, "_as_cp") else own_model(x)
