"""A run directory, as it is reached through a link to the helper."""

import contextlib
import functools
import json
import posixpath
import re
from collections.abc import Awaitable, Sequence

from slurmfun._core.run.model import Batch, Pool, Submission
from slurmfun._core.run.sizes import learned_in
from slurmfun._core.run.state import RunState
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._format import inbox, upgrades
from slurmfun._format.dependencies import records
from slurmfun._format.events import Location
from slurmfun._format.layout import (
    FORMAT,
    RELATIVE,
    Assignment,
    BatchFile,
    Files,
    Layout,
    Manifest,
    RecordingPlan,
    forwarding_beside,
)
from slurmfun._format.settings import idle_seconds, jobs_stop_on_error
from slurmfun._jobs.scheduler import cpus_of_job
from slurmfun._options import amount_of, count_gpus
from slurmfun._site import files, transfer
from slurmfun._site.link import Link
from slurmfun._worker import script

_FORWARDING_BYTES = 128


class DamagedRunError(SlurmfunError):
    """A run lacks a part without which it cannot be opened, as after a purge of old files."""

    def __init__(self, root: str, damage: str) -> None:
        super().__init__(root, damage)
        self.root = root

    def __str__(self) -> str:
        return f"{self.args[1]}. `slurmfun rm {posixpath.basename(self.root)}` deletes what is left of the run."


class RunDirectory:
    def __init__(self, link: Link, root: str) -> None:
        self.link = link
        self.layout = Layout(root)

    @property
    def root(self) -> str:
        return self.layout.root

    def move_to(self, root: str) -> None:
        """Over SSH, a new run learns its full path only once the home directory on the cluster is known."""
        self.layout = Layout(root)

    def deleted(self) -> RunNotFoundError:
        return RunNotFoundError(f"the run in {self.root} has been deleted, by hand or by keep=False")

    async def exists(self, path: str) -> bool:
        return await self.link.call(files.exists, path)

    async def read_manifest(self) -> Manifest:
        try:
            data = await self.link.call(files.read_private, self.root, self.layout.manifest)
        except OSError as error:
            raise SlurmfunError(f"cannot open the run in {self.root}: {error.strerror}") from None
        if data is None:
            raise RunNotFoundError(f"there is no run in {self.root}")
        try:
            manifest = upgrades.read_manifest(data)
            is_newer = manifest["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise DamagedRunError(self.root, f"{self.layout.manifest} is damaged, or is not slurmfun's") from None
        if is_newer:
            raise SlurmfunError(
                f"the run in {self.root} has format {manifest['format']}, and this slurmfun knows only up to {FORMAT}: "
                "upgrade slurmfun to open it"
            )
        return manifest

    async def read_entries(self, first: int) -> list[bytes]:
        """The ledger's entries from this one on, as far as they can be seen."""
        names = await self.link.call(files.listing, self.layout.ledger, first or -1)
        listed = {int(name[:-5]) for name in names or () if re.fullmatch(r"\d{6,9}\.json", name)}
        numbers = range(first, min(max(listed, default=0), len(listed)) + 1)
        entries = await self.link.each(files.read, [(self.layout.entry(number),) for number in numbers])
        seen = entries.index(None) if None in entries else len(entries)
        if names is None or (seen < len(entries) and (first + seen not in listed or first + seen == 0)):
            if not await self.exists(self.layout.manifest):
                raise self.deleted()
            missing = self.layout.ledger if names is None else self.layout.entry(first + seen)
            raise DamagedRunError(
                self.root, f"the run's ledger, its record of what was submitted, is not whole: {missing} is missing"
            )
        return [data or b"" for data in entries[:seen]]

    async def has_entry(self, number: int) -> bool:
        return await self.exists(self.layout.entry(number))

    async def write(self, contents: Files, offsets: dict[str, int] | None = None) -> None:
        """Write files, or add to them at these offsets, in requests of a bounded size."""
        offsets = offsets or {}

        def write(pieces: list[Location]) -> Awaitable[list[None]]:
            parts = [(path, bytes(memoryview(contents[path])[start:stop]), start) for path, start, stop in pieces]
            calls = [(self.root, self.root + path, data, offsets.get(path, 0) + at) for path, data, at in parts]
            return self.link.each(files.write, calls)

        await transfer.move((Location(path, 0, len(data)) for path, data in contents.items()), write)

    async def note_use(self, name: str, paths: list[str]) -> None:
        """Keep these environments or copies of files from being removed, for as long as the run exists."""
        lines = "".join(f"{path}\n" for path in paths).encode(errors="surrogateescape")
        await self.link.call(files.replace, self.root, self.layout.uses(name), lines)

    async def write_batches(self, batches: list[Batch], pools: list[Pool]) -> None:
        """Write what the jobs of these batches read. It follows from the ledger, so any process may do this."""
        contents, expects_more = {}, functools.cache(Pool.expects_more)
        for batch in (batch for batch in batches if batch.pending or batch.skips):
            pool, request = batch.pool.id, batch.request
            contents[f"{self.layout.claims(batch.id)}/"] = b""
            if batch.skips:
                contents[self.layout.skips(pool, batch.id)] = json.dumps(batch.skips.edges).encode()
            if batch.pending:
                file = BatchFile(
                    calls=batch.calls.edges,
                    slices=batch.slices,
                    attempt=request.attempt,
                    continues=request.continues,
                    inputs=request.inputs,
                    is_last=not expects_more(batch.pool),
                    time_per_call=batch.time_per_call,
                    mem_per_call=batch.mem_per_call,
                )
                contents[self.layout.batch(pool, batch.id)] = json.dumps(file).encode()
        await self.link.each(files.replace, [(self.root, path, data) for path, data in contents.items()])
        messages = {pool: inbox.encode((pool.inbox or [])[pool.inbox_written :]) for pool in pools}
        await self.link.each(
            files.write,
            [
                (self.root, self.layout.inbox(pool.id), data, pool.inbox_written * inbox.LINE_BYTES)
                for pool, data in messages.items()
            ],
        )

    async def send_for_adopted_workers(self, state: RunState) -> None:
        """Leave word, beside the script that each was submitted with, of the run that it should move to."""
        for submission in (each for each in state.submissions if each.adopted_script):
            await self.write_submission(state.manifest, submission, "")
            # It is written in place, since a node may have cached the file that a rename would replace.
            address = json.dumps([state.manifest["id"], submission.id]).encode().ljust(_FORWARDING_BYTES)
            with contextlib.suppress(FileNotFoundError):
                path = forwarding_beside(submission.adopted_script)
                await self.link.call(files.write, posixpath.dirname(path), path, address)

    async def write_submission(
        self,
        manifest: Manifest,
        submission: Submission,
        start_in: str,
        recording: RecordingPlan | None = None,
        foreign: Sequence[str] = (),
        *,
        in_allocation: bool = False,
    ) -> None:
        """Put in place all that the jobs of a submission need."""
        id, pool, request = submission.id, submission.pool, submission.request
        function, modules, policy = pool.settings.program.function, pool.settings.program.modules, pool.policy
        assignment = Assignment(
            lane=pool.id,
            batch=request.batch,
            calls=[0, request.tasks.edges[-1]] if request.tasks == request.calls else request.calls.edges,
            first_batch=min((id for id, batch in pool.active.items() if not batch.request.held), default=0),
            calls_per_pickle=manifest["calls_per_pickle"],
            executor=manifest["executor"],
            function=None if function.named_by_calls else function.folder,
            code=modules.folder,
            path=modules.path,
            shared_disk=modules.shared_disk,
            ranked=policy.launch == "srun",
            max_continues=policy.max_continues if policy.checkpoint else None,
            fs_timeout=policy.fs_timeout,
            detects_interruptions=True,
            # A wrong guess costs a shared worker its job, so after one, the workers that follow need better evidence.
            guesses_from_text=request.batch is not None or not (pool.false_alarms or manifest["scheduler"] == "local"),
            takes_reports=True,
            cpus=cpus_of_job(pool.resources, policy.slots),
            has_dependency="dependency" in pool.resources,
            is_local=manifest["scheduler"] == "local",
            columns=manifest["columns"],
            inputs=next((batch.request.inputs for batch in submission.batches()), None),
            stops_on_error=jobs_stop_on_error(policy),
            needs_sbatch=bool(policy.unattended) and manifest["scheduler"] != "local",
            idle=idle_seconds(policy.idle, is_executor=manifest["executor"]),
            has_inbox=pool.inbox is not None,
            gives_back=manifest["executor"] and not policy.chunksize,
            adopted=list(submission.jobs),
            recording=recording,
            foreign_variables=list(foreign),
            is_watched=bool(policy.time_per_call) or "mem" in learned_in(manifest, pool),
            slots=policy.slots,
            most_calls=None if manifest["executor"] else manifest["calls"],
            asked_for_gpus=count_gpus(pool.resources) > 0,
            env_names=list(pool.settings.environment.env),
            mem=amount_of(submission.resources, "mem") or None,
            shares_nodes=in_allocation,
        )
        text = script.render(self.layout, id, pool.settings, start_in, pool.resources.get("cpus_per_task"))
        # A job makes its own folder of journals if it can, which shows that it has started.
        journals = RELATIVE.journals(id) if upgrades.may_have_old_workers(manifest) else RELATIVE.all_journals
        contents: Files = {
            RELATIVE.assignment(id): json.dumps(assignment).encode(),
            RELATIVE.script(id): text.encode(errors="surrogateescape"),
            f"{journals}/": b"",
            f"{RELATIVE.logs(id)}/": b"",
        }
        await self.write(contents | ({f"{records.FOLDER}/": b""} if recording else {}))
