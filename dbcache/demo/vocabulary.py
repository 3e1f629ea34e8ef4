"""The words that the bundled model knows. The weights depend on their order."""

import re
from collections.abc import Mapping

VOCABULARY: Mapping[str, tuple[str, ...]] = {
    "colours": ("red", "yellow", "blue", "white", "purple", "orange"),
    "shapes": ("circle", "square", "triangle", "cross", "ring"),
    "motions": ("left", "right", "up", "down"),
    "backdrops": ("grass", "sand", "water", "bricks"),
}
FILLERS = ("a", "an", "the", "moving", "on", "over")
WORDS = ("", *(word for group in VOCABULARY.values() for word in group))  # 0 is padding
TEXT_LENGTH = 8
TEXT_DIM = 32


def word_ids(prompt: str, vocabulary: Mapping[str, tuple[str, ...]] = VOCABULARY) -> list[int]:
    """The prompt's words, less the fillers, as indices into `WORDS`."""
    words = [word for word in re.findall(r"[^\s.,!]+", prompt.lower()) if word not in FILLERS]
    for word in words:
        if not any(word in group for group in vocabulary.values()):
            groups = {**vocabulary, "fillers": FILLERS}
            known = "; ".join(f"{name}: {', '.join(group)}" for name, group in groups.items())
            raise ValueError(f"The prompt has the unknown word {word!r}. This model knows {known}.")
    if len(words) > TEXT_LENGTH:
        raise ValueError(f"The prompt has {len(words)} words besides fillers. Use at most {TEXT_LENGTH}.")
    return [WORDS.index(word) for word in words]
