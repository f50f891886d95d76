"""The table of forms."""

from collections.abc import Callable

from devplace.graph.derivatives import Gradients, Rule

Form = Callable[..., Gradients | None]
"""Called like a rule. It gives None where it does no better than the rule."""

FORMS: dict[Rule, Form] = {}
"""By the rule that each stands in for, so that none displaces a user's rule."""


def form_of(rule: Rule) -> Callable[[Form], Form]:
    return lambda form: FORMS.setdefault(rule, form)
