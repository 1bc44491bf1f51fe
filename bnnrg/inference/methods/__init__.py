"""The built-in inference methods."""

from bnnrg.errors import InputError, get_option
from bnnrg.inference.method import Method
from bnnrg.inference.methods.autoguide import AutoguideSVI
from bnnrg.inference.methods.hmc import HMC, NUTS
from bnnrg.inference.methods.ivon import IVON
from bnnrg.inference.methods.laplace import Laplace
from bnnrg.inference.methods.map import MAP, Dropout, Ensemble
from bnnrg.inference.methods.mclmc import MCLMC
from bnnrg.inference.methods.sghmc import SGHMC
from bnnrg.inference.methods.svi import SVI

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (IVON, SVI, HMC, NUTS, MCLMC, SGHMC, MAP, Ensemble, Dropout, Laplace)
}


def select_implementation(method: Method) -> Method:
    """Return ``method``, as an instance of the class that its settings need."""
    return AutoguideSVI(**vars(method)) if type(method) is SVI and method.guide is not None else method


def get_method(method: str | Method) -> Method:
    """Return the built-in method of this name with default settings, or ``method`` if it is an instance."""
    if isinstance(method, str):
        return get_option("method", method.lower(), METHODS)()
    if not isinstance(method, Method):
        raise InputError(f"method must be a name or an instance such as IVON(), not {method!r}")
    return method
