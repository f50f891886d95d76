"""The same gradients in the forms that a GPU's libraries are made for. Importing a family registers its forms."""

from devplace.autodiff.accelerated import activations, convolution, normalization, pooling  # noqa: F401
from devplace.autodiff.accelerated.table import FORMS

__all__ = ["FORMS"]
