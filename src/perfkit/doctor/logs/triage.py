"""Picks the few lines of a block that deserve a closer look.

A large log repeats a few hundred lines that differ only in numbers and addresses. Each such
form is judged once, and the verdict is reused.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import compress

from perfkit.doctor.logs.entries import alarm_of
from perfkit.doctor.logs.reader import Block
from perfkit.doctor.rules import could_match

_VARYING = b"0123456789abcdef"
_MAX_FORMS = 100_000
_READS_PER_FORM = 200


class Triage:
    def __init__(self) -> None:
        # By hash, so that long lines cost no memory.
        self._matters: dict[int, bool] = {}
        self._reads: Counter[int] = Counter()

    def lines_in(self, block: Block) -> Iterator[tuple[int, int]]:
        """Each line's index, and how many lines it stands for.

        Once a form has been read often, only its last line in each block is.
        """
        stripped = block.text.encode(errors="replace").translate(None, _VARYING)
        forms = list(map(hash, stripped.split(b"\n")))
        last_index = dict(zip(forms, range(len(forms)), strict=True))
        if len(self._matters) > _MAX_FORMS:
            self._matters.clear()
            self._reads.clear()
        for form in last_index.keys() - self._matters.keys():
            line = block.lines[last_index[form]]
            self._matters[form] = bool(alarm_of(line)) or could_match(line)
        wanted = {form for form in last_index if self._matters[form]}
        unread: Counter[int] = Counter()
        for index in compress(range(len(forms)), map(wanted.__contains__, forms)):
            form = forms[index]
            if self._reads[form] < _READS_PER_FORM or index == last_index[form]:
                self._reads[form] += 1
                yield index, 1 + unread.pop(form, 0)
            else:
                unread[form] += 1
