"""From what the user calls a rule to a `Rule`."""

from collections.abc import Sequence

from nnassay._errors import InputError, blamed_on
from nnassay.runs import slug
from nnassay.training import RULES, Rule

RuleSource = str | Rule | type[Rule]


def rules_of(sources: Sequence[RuleSource]) -> list[Rule]:
    """The rules in their order, after backprop."""
    given = [source.casefold() if isinstance(source, str) else source for source in sources]
    rules = [_rule(source) for source in dict.fromkeys(["bp", *given])]
    keys = [slug(rule.name) for rule in rules]
    for rule, key in zip(rules, keys, strict=True):
        if keys.count(key) > 1:
            raise InputError(
                f"Two rules have a name like '{rule.name}'. Give each its own, with `name=`."
            )
    return rules


def _rule(source: object) -> Rule:
    if isinstance(source, Rule):
        return source
    if isinstance(source, type) and issubclass(source, Rule):
        with blamed_on(f"{source.__name__}()", "Make the rule yourself, and give that."):
            return source()
    if isinstance(source, str) and source in RULES:
        return RULES[source]()
    raise InputError(
        f"There is no rule {source!r}. Use {', '.join(RULES)}, a subclass of nnassay.Rule, "
        "or in Python a trained torch.nn.Module."
    )
