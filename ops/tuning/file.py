"""The tuning file's format."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import planner
from .._core.atomic import save_json

FORMAT, VERSION = "fusedops-tuning", 1
M_FIELD = 3  # of a signature
CURE = "make a new file with `python -m ops tune`"


class Identity(NamedTuple):
    """What measurements depend on."""

    card: str
    capability: int
    multiprocessors: int

    @classmethod
    def of(cls, device: int) -> "Identity":
        return cls(torch.cuda.get_device_name(device), *planner.card(device))


class Entry(NamedTuple):
    signature: str  # of the problem that was timed
    plan: str

    @property
    def bucket(self) -> str:
        """The signature with m rounded up to a power of two: the problems that share this plan."""
        words = self.signature.partition(" shared")[0].split()
        words[M_FIELD] = str(1 << (int(words[M_FIELD]) - 1).bit_length())
        return " ".join(words)


def write(path: Path, identity: Identity, entries: Iterable[Entry]) -> None:
    """Of entries in one bucket, the last is kept."""
    plans = {entry.bucket: entry._asdict() for entry in entries}
    save_json(path, {"format": FORMAT, "version": VERSION, **identity._asdict(), "plans": plans})


def read(path: Path) -> tuple[Identity, list[Entry]]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        if document["version"] == VERSION:
            entries = {bucket: _record(Entry, fields) for bucket, fields in document["plans"].items()}
            if misfiled := [bucket for bucket, entry in entries.items() if entry.bucket != bucket]:
                raise ValueError(f"the entry {misfiled[0]!r} holds another problem")
            return _record(Identity, document), list(entries.values())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or is not a tuning file ({cause}); {CURE}") from None
    raise ValueError(f"{path} has version {document['version']!r}, and this release reads version {VERSION}; {CURE}")


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    for name, expected in kind.__annotations__.items():
        if type(fields[name]) is not expected:
            raise TypeError(f"{name} is {fields[name]!r}")
    return kind._make(fields[name] for name in kind._fields)


def read_for(path: Path, here: Identity) -> list[Entry]:
    """The file's entries, if they were tuned on this kind of card."""
    made_on, entries = read(path)
    if made_on != here:
        theirs, ours = (f"{x.card} (sm_{x.capability}, {x.multiprocessors} multiprocessors)" for x in (made_on, here))
        raise ValueError(f"{path} was tuned on {theirs}, but this card is {ours}; {CURE}")
    return entries


def still_offered(path: Path, here: Identity) -> list[Entry]:
    """The file's entries whose plans this build has. One warning counts the others."""
    entries, card = read_for(path, here), (here.capability, here.multiprocessors)
    try:
        offered = [x for x in entries if any(x.plan == plan for plan, *_ in planner.candidate_plans(x.signature, card))]
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); {CURE}") from None
    if retired := [entry.plan for entry in entries if entry not in offered]:
        warnings.warn(
            f"this build of fusedops lacks {len(retired)} of the {len(entries)} plans in {path}, such as "
            f"{retired[0]!r}, and plans those products afresh; `python -m ops tune` renews them",
            RuntimeWarning,
            stacklevel=3,
        )
    return offered
