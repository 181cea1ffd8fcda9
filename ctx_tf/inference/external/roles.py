"""Which of another detector's classes owns, and which are owned."""

import logging
from collections.abc import Sequence

from ctx_tf.data.attachments import Roles
from ctx_tf.data.class_pairs import absence_pairs
from ctx_tf.data.item_names import people_classes, usual_items
from ctx_tf.data.names import find_class
from ctx_tf.data.readers.draft import listing
from ctx_tf.errors import UserError

logger = logging.getLogger(__name__)


def external_roles(
    classes: Sequence[str],
    model_classes: Sequence[str],
    model_roles: Roles | None,
    owner: str | None = None,
    items: Sequence[str] | None = None,
    required_items: Sequence[str] | None = None,
) -> Roles:
    """Roles in the spelling of the detector's `classes`. The model's fill in what is not given."""

    def spelt(names: Sequence[str]) -> list[str]:
        known = [*classes, *model_classes]
        listed = [names] if isinstance(names, str) else names
        return [next((known[k] for k in find_class(name, known)), name) for name in listed]

    usual = [model_roles.person] if model_roles else []
    present = [name for name in usual if name in classes] + people_classes(classes)
    [owner] = spelt([owner] if owner else [*present, *usual, "person"][:1])
    own = model_roles if model_roles and model_roles.person == owner else Roles(owner, ())
    required = spelt(own.required_items if required_items is None else required_items)
    named = spelt(items or ())
    names = [name for name in dict.fromkeys([*classes, *named, *required]) if name != owner]
    if owner in (*named, *required):
        raise UserError(f'"{owner}" cannot be both the owner and an item.')

    absent = absence_pairs(names) | {i: a for i, a in own.absence_classes.items() if a in names}
    paired = absence_pairs(classes).values()
    marked = [item for item, absence in absent.items() if absence not in paired]
    if unknown := [n for n in required if n not in (*classes, *model_classes, *named, *marked)]:
        raise UserError(
            f"The results have no class {listing(unknown)}, so everyone would lack it. Theirs are:"
            f" {listing(classes, 100)}. If the detector just found none, name it in --items too."
        )
    if items is None:
        by_name = usual_items(names) if people_classes([owner]) else []
        named = [name for name in names if name in (*own.add_ons, *by_name)]
    chosen = {*named, *required}
    absent = {item: absence for item, absence in absent.items() if {item, absence} & chosen}
    add_ons = [name for name in names if name in {*chosen, *absent, *absent.values()}]
    _report(owner, add_ons, classes)
    return Roles(
        owner,
        tuple(add_ons),
        tuple(dict.fromkeys(required)),
        class_distances=own.class_distances,
        absence_classes=absent,
    )


def _report(owner: str, add_ons: Sequence[str], classes: Sequence[str]) -> None:
    """A class may be missing only from these images, so that is no error."""
    others = listing([name for name in classes if name not in (owner, *add_ons)], 100)
    if not classes:
        return
    if missing := [name for name in (owner, *add_ons) if name not in classes]:
        logger.warning(
            "The results have no %s. --owner and --items can name any of: %s.",
            *(listing(missing), listing(classes, 100)),
        )
    elif not add_ons and others:
        logger.warning('Nothing is linked to "%s". Name --items from: %s.', owner, others)
    elif add_ons:
        logger.info('Linking to "%s": %s.', owner, listing(add_ons, 100))
