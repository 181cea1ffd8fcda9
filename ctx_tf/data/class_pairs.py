"""Classes that their names pair up: left with right, and an item with its absence."""

import re
from collections.abc import Sequence

from ctx_tf.data.names import class_key

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l", "lh": "rh", "rh": "lh"}
_HAS_SIDES = "hand|foot|arm|leg|eye|ear|turn|arrow|glove|shoe|boot|keep|go"
_RUN_TOGETHER = re.compile(f"(left|right)({_HAS_SIDES})s?|({_HAS_SIDES})(left|right)")
_ABSENT = {"no", "non", "not", "without", "wo", "missing", "absent", "off", "none", "lacks"}
_PRESENT = {"with", "w", "wearing", "wears", "wear", "worn", "on", "has", "present", "yes", "a"}
_ABSENT_PREFIXES = "no", "non", "un", "without", "notwearing"


def mirrored_labels(class_names: Sequence[str]) -> list[int] | None:
    """Each class's index after a horizontal flip. None if a sided class has no counterpart."""
    words = [_words(name) for name in class_names]
    places = {"".join(own): k for k, own in enumerate(words)}
    labels = []
    for k, own in enumerate(words):
        sided = [
            word in _OTHER_SIDE and not _is_letter(own, w, words) for w, word in enumerate(own)
        ]
        if any(sided):
            swapped = (_OTHER_SIDE[w] if is_ else w for w, is_ in zip(own, sided, strict=True))
            other = places.get("".join(swapped))
        else:
            key = re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], "".join(own))
            alone = None if any(map(_RUN_TOGETHER.fullmatch, own)) else k
            other = k if key == "".join(own) else places.get(key, alone)
        if other is None:
            return None
        labels.append(other)
    return labels


def _is_letter(own: list[str], place: int, classes: list[list[str]]) -> bool:
    """Whether an l or r is one of a series, as in size_s, size_m and size_l."""
    return len(own[place]) == 1 and any(
        len(other) == len(own)
        and re.fullmatch("[a-km-qs-z]", other[place])
        and [*other[:place], own[place], *other[place + 1 :]] == own
        for other in classes
    )


def absence_pairs(class_names: Sequence[str]) -> dict[str, str]:
    """By item, the class that marks its absence: `no-helmet`, `without_mask`, `vest off`."""
    words = {name: _words(re.sub("(?i)w/o", " wo ", name)) for name in class_names}
    items = {name: own for name, own in words.items() if _ABSENT.isdisjoint(own)}
    pairs: dict[str, str] = {}
    loose: dict[str, str] = {}
    for name, own in words.items():
        if name in items:  # Or its words run together, as in "nomask".
            key = class_key(name)
            wanted = {_core([key[len(no) :]]) for no in _ABSENT_PREFIXES if key.startswith(no)}
        else:
            wanted = {_core(own)}
        exact = [item for item, its in items.items() if _core(its) in wanted - {""}]
        pairs = dict.fromkeys(exact, name) | pairs
        if not exact and name not in items:  # As "no-vest" is for "safety vest".
            alike = [item for item, its in items.items() if _is_end(_rest(its), _rest(own))]
            if len(alike) == 1:
                loose.setdefault(alike[0], name)
    return {name: (loose | pairs)[name] for name in class_names if name in loose | pairs}


def names_item(name: str, item: str) -> bool:
    """Whether a class's last words are the item, as in `Safety Vests` and `no-vest`."""
    words, wanted = _rest(_words(name)), _core(_words(item))
    return any(_core(words[start:]) == wanted for start in range(len(words)))


def _words(name: str) -> list[str]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", apart.casefold())


def _rest(words: list[str]) -> list[str]:
    return [word for word in words if word not in _ABSENT | _PRESENT]


def _core(words: list[str]) -> str:
    """The item that the words speak of, in the singular."""
    text = "".join(_rest(words)).removeprefix("with").replace("hardhat", "helmet")
    return re.sub(r"(?<=ss|ch|sh)es$|(?<=x)es$|(?<!s)s$", "", text)


def _is_end(first: list[str], second: list[str]) -> bool:
    """Whether the last words of one name are all of the other."""
    return any(
        _core(whole) == _core(longer[start:])
        for whole, longer in ((first, second), (second, first))
        for start in range(1, len(longer))
    )
