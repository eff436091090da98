"""Which files a batch reads and writes. Only this machine's notes say so, never a plan."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from stretto.activities.storage.sealing import Sealing
from stretto.batch.folders import is_many, would_hold
from stretto.core.data.errors import UsageError
from stretto.core.data.plain import Data, digest
from stretto.workers.home import private_home


class Claim(Data):
    id: str
    out: Path
    each: Path | None = None
    definition: str | None = None
    """A digest of what made the results in the out file."""


class Claims:
    def __init__(self, home: Path) -> None:
        self._folder = private_home(home) / "batches"
        self._folder.mkdir(exist_ok=True)

    def of_run(self, id: str) -> Claim | None:
        return self._read("run", id)

    @contextmanager
    def holding(self, claim: Claim, *, resuming: bool) -> Iterator[None]:
        """Refuses an out file that has anything in it but this run's results."""
        try:
            lock = FileLock(self._note("lock", str(claim.out)), timeout=0).acquire()
        except Timeout:
            raise UsageError(
                f"another command is writing {claim.out}. Wait for it, or choose another --out."
            ) from None
        with lock:
            self._check(claim, resuming)
            yield

    def ledger(self, claim: Claim) -> Path:
        return self._note("ledger", str(claim.out))

    def record(self, claim: Claim) -> None:
        for note in (self._note("run", claim.id), self._note("out", str(claim.out))):
            draft = note.with_suffix(".draft")
            draft.write_bytes(Sealing().seal(claim.model_dump_json().encode()))
            draft.replace(note)

    def _check(self, claim: Claim, resuming: bool) -> None:
        out = claim.out
        if out.suffix.lower() in (".tsv", ".xlsx", ".parquet") and out != claim.each:
            raise UsageError(f"name the out file {out.stem}.jsonl or {out.stem}.csv.")
        if claim.each and is_many(claim.each) and would_hold(claim.each, out):
            raise UsageError(f"{out} would be one of the rows. Choose another --out.")
        if not out.parent.is_dir():
            raise UsageError(f"there is no folder {out.parent}. Make it, or choose another --out.")
        if not out.exists():
            return
        if not out.is_file():
            raise UsageError(f"{out} is not a plain file. Choose another --out.")
        if claim.each and claim.each.exists() and out.samefile(claim.each):
            raise UsageError(f"{out} is the input. Choose another --out.")
        owner = self._read("out", str(out))
        if not out.stat().st_size or (resuming and owner and owner.id == claim.id):
            return
        hint = f" To carry on with its run: stretto resume {shlex.quote(owner.id)}" if owner else ""
        raise UsageError(f"{out} exists. Remove it, or choose another --out.{hint}")

    def _note(self, kind: str, name: str) -> Path:
        return self._folder / f"{kind}-{digest(name)}"

    def _read(self, kind: str, name: str) -> Claim | None:
        try:
            return Claim.model_validate_json(
                Sealing().open(self._note(kind, name).read_bytes()) or b""
            )
        except FileNotFoundError, ValidationError:
            return None
