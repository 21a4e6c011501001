"""The tuning file's format."""

import hashlib
import json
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
    build: str  # a digest of the kernels' names

    @classmethod
    def of(cls, device: int) -> "Identity":
        digest = hashlib.sha256("\n".join(sorted(planner.kernel_names())).encode()).hexdigest()[:16]
        return cls(torch.cuda.get_device_name(device), *planner.card(device), digest)


class Entry(NamedTuple):
    signature: str  # of the problem that was timed
    plan: str

    @property
    def bucket(self) -> str:
        """The signature with m rounded up to a power of two: the problems that share this plan."""
        words = self.signature.split()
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
    """The file's entries, if every one of them holds for this card and build."""
    made_on, entries = read(path)
    if made_on[:3] != here[:3]:
        theirs, ours = (f"{x.card} (sm_{x.capability}, {x.multiprocessors} multiprocessors)" for x in (made_on, here))
        raise ValueError(f"{path} was tuned on {theirs}, but this card is {ours}; {CURE}")
    if made_on.build != here.build:
        raise ValueError(f"{path} was tuned with a build of fusedops that has other kernels; {CURE}")
    for signature, plan in entries:
        try:
            candidates = planner.candidate_plans(signature, (here.capability, here.multiprocessors))
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}); {CURE}") from None
        if not any(candidate.plan == plan for candidate in candidates):
            raise ValueError(f"{path} holds the plan {plan!r}, which this build cannot run for {signature!r}; {CURE}")
    return entries
